"""What every kind of input offers, and the description of it that a run keeps."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ucvme.devices import to_device
from ucvme.errors import MissingExtra, UserError, listing
from ucvme.progress import progress_bar
from ucvme.setting import Clips

Kind = Literal["image", "video", "table"]
MAX_PIXELS = 100_000_000
MAX_IMAGE_BYTES = 2**31
MAX_FRAMES = 100_000
DECODING = 2  # raised whenever a file that could be read before comes out as other pixels


@dataclass(frozen=True)
class InputSpec:
    """How raw inputs become a network's input. Learned from the training rows alone."""

    kind: Kind
    shape: tuple[int, ...]  # of one input, as the encoder takes it
    mean: list[float] = field(default_factory=list)  # per band, of pixels scaled to 0..1
    deviation: list[float] = field(default_factory=list)
    fps: float | None = None  # the frame rate that `frame_step` refers to
    frame_step: int = 1
    features: list[dict[str, Any]] = field(default_factory=list)
    # The defaults from here on describe runs that were saved without these fields.
    decoding: int = 1  # the version of the decoders and of resizing
    aspect: float | None = None  # width / height that fills the square; None stretches any shape
    white: int | None = None  # the stored value that is scaled to 1; None for measurements
    eight_bit: bool = False  # ordinary 8-bit grey or colour, as pretrained encoders saw
    rescaled: bool = False  # trained on DICOM whose stored values all needed their rescaling


class Source:
    """The inputs of a table's rows. Set `spec`, from `learn_spec` or a run, before reading."""

    spec: InputSpec
    digests: np.ndarray  # one integer a row, equal for equal content

    def learn_spec(self, rows: np.ndarray) -> InputSpec:
        raise NotImplementedError

    def use(self, spec: InputSpec) -> None:
        self.spec = spec

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        """One raw input a row. With `rng`, a video gives a random clip; without, its middle."""
        raise NotImplementedError

    def scoring_batches(
        self, rows: np.ndarray, size: int, clips: Clips | np.random.Generator
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Raw inputs, each with its position in `rows`. A video's position comes once a clip."""
        for start in range(0, len(rows), size):
            positions = np.arange(start, min(start + size, len(rows)))
            yield positions, self.read(rows[positions])

    def close(self) -> None:
        """Release any scratch file."""


class Matrix(Source):
    """Inputs that are all in memory, on any device."""

    def __init__(self, spec: InputSpec, inputs: Tensor) -> None:
        self.spec, self.inputs = spec, inputs

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return self.inputs[to_device(torch.tensor(rows), self.inputs.device)]


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` rows, evenly spaced."""
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]


def pixel_statistics(samples: Iterator[np.ndarray]) -> tuple[list[float], list[float]]:
    """Each band's mean and deviation, over [..., bands] arrays. NaN is left out."""
    moments = []
    for sample in samples:
        pixels = np.ma.masked_invalid(sample.reshape(-1, sample.shape[-1]).astype(float))
        moments.append(np.ma.stack([pixels.mean(0), pixels.var(0)]))
    means, variances = np.ma.stack(moments, axis=1)
    deviation = np.sqrt((variances.mean(0) + means.var(0)).filled(0))
    return means.mean(0).filled(0).tolist(), np.where(deviation > 0, deviation, 1).tolist()


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")


def check_length(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise UserError(f"over the limit of {MAX_FRAMES:,} frames")


def check_decoded_bytes(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise UserError(f"over the limit of {MAX_IMAGE_BYTES >> 30} GiB decoded")


def name_of(item: Path | np.ndarray, row: int) -> str:
    return str(item) if isinstance(item, Path) else f"array {row}"


def decode_all[Item: Path | np.ndarray, T](
    items: Sequence[Item], decode: Callable[[Item], T]
) -> Iterator[T]:
    """Decode files in threads, in order. Once all are tried, one error lists the failures."""

    def attempt(row: int) -> T | UserError:
        item = items[row]
        try:
            if isinstance(item, Path) and not item.is_file():
                raise UserError("missing")
            return decode(item)
        except MissingExtra as error:
            raise MissingExtra(f"Cannot read {name_of(item, row)}. {error}") from None
        except (UserError, PermissionError) as error:
            return UserError(f"{name_of(item, row)} ({getattr(error, 'strerror', error)})")

    failures, progress = [], progress_bar("Reading", len(items))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, progress:
        for chunk in batched(range(len(items)), 256):  # bounds what waits in memory
            for result in pool.map(attempt, chunk):
                progress.update()
                if isinstance(result, UserError):
                    failures.append(result)
                else:
                    yield result
    if failures and not isinstance(items[0], Path):
        raise UserError(f"{len(failures)} arrays are not pictures: {listing(failures, 5)}.")
    if failures:
        raise UserError(
            f"{len(failures)} of {len(items)} files cannot be read: {listing(failures, 20)}.\n"
            "Replace them, remove their rows, or point --root at their folder."
        )
