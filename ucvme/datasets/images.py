"""Images, decoded and resized once into a scratch file, so that memory stays bounded."""

import io
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ucvme.datasets import first_decoding
from ucvme.datasets.image_files import open_image
from ucvme.datasets.pixels import (
    Frames,
    Origin,
    batch_type,
    check_rescaling,
    conform,
    digest,
    in_units,
    pixel_digest,
    resize,
    scaled,
    white_of,
    with_origins,
)
from ucvme.datasets.source import (
    DECODING,
    MAX_IMAGE_BYTES,
    InputSpec,
    Source,
    check_frame_size,
    decode_all,
    name_of,
    pixel_statistics,
    spread,
)
from ucvme.errors import UserError, first_line
from ucvme.files import cache_folder


class Decoded(NamedTuple):
    pixels: np.ndarray  # [size, size, bands], as uint8 or else as float32 with NaN where missing
    digest: int
    origin: Origin


class Entry(NamedTuple):
    """A decoded image's place in the scratch file."""

    offset: int
    dtype: np.dtype
    bands: int
    digest: int
    origin: Origin


def _array_frames(array: np.ndarray) -> Frames:
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise UserError(f"{array.dtype} of shape {array.shape}, not height × width [× bands]")
    check_frame_size(array.shape[1], array.shape[0])
    return Frames.still(np.atleast_3d(array))


def _decode(item: Path | np.ndarray, size: int, decoding: int, bands: int | None) -> Decoded:
    if isinstance(item, Path) and decoding == 1:
        with suppress(Exception):  # what decoding 1 cannot read, it has no predictions to keep for
            data = item.read_bytes()
            pixels = first_decoding.image_pixels(data)
            origin = Origin(1, white_of(pixels.dtype))
            resized = first_decoding.resize(scaled(pixels, origin.white), size)
            return Decoded(resized, digest(data), origin)
    frames = open_image(item, bands) if isinstance(item, Path) else _array_frames(item)
    if frames.count > 1:
        raise UserError(f"a video of {frames.count} frames, in a run that takes images")
    pixels = next(frames.pixels)
    resized = resize(scaled(pixels, frames.white), size)
    return Decoded(resized, pixel_digest(pixels), frames.origin(pixels))


def decode_image(
    item: Path | np.ndarray, size: int, decoding: int = DECODING, bands: int | None = None
) -> Decoded:
    if isinstance(item, Path) and not 0 < item.stat().st_size <= MAX_IMAGE_BYTES:
        raise UserError(f"empty, or over the limit of {MAX_IMAGE_BYTES >> 30} GiB")
    try:
        return _decode(item, size, decoding, bands)
    except (UserError, PermissionError):
        raise
    except Image.DecompressionBombError:
        raise UserError("far over the limit on pixels") from None
    except Image.UnidentifiedImageError:
        raise UserError("cut off or not an image") from None
    except Exception as error:  # each decoder has its own types for a bad file
        raise UserError(f"cut off or unsupported: {first_line(error)}") from None


def _as_colour(bands: int) -> int:
    return 3 if bands == 1 else bands  # pretrained encoders take grey as colour


class ImageSource(Source):
    """Of files, or of arrays that are [height, width] or [height, width, bands]."""

    def __init__(self, items: Sequence[Path | np.ndarray], size: int) -> None:
        self.items, self.size, self.decoding = items, size, DECODING
        # It has no name on disk, so it vanishes with the process, however that ends.
        self.file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115

    def _store(self, items: Sequence[Path | np.ndarray], bands: int | None = None) -> list[Entry]:
        decode = partial(decode_image, size=self.size, decoding=self.decoding, bands=bands)
        entries = []
        for pixels, content, origin in decode_all(items, decode):
            offset = self.file.seek(0, io.SEEK_END)
            self.file.write(pixels.tobytes())
            entries.append(Entry(offset, pixels.dtype, pixels.shape[2], content, origin))
        return entries

    @cached_property
    def entries(self) -> list[Entry]:
        """Decoded when first needed, so that a saved spec can choose the decoders."""
        return self._store(self.items)

    @cached_property
    def digests(self) -> np.ndarray:  # type: ignore[override]
        return np.array([entry.digest for entry in self.entries], np.uint64)

    def _image(self, row: int, bands: int) -> np.ndarray:
        entry = self.entries[row]
        self.file.seek(entry.offset)
        data = self.file.read(self.size**2 * entry.bands * entry.dtype.itemsize)
        pixels = np.frombuffer(data, entry.dtype).reshape(self.size, self.size, -1)
        return np.broadcast_to(pixels, (self.size, self.size, bands))

    def _require_bands(self, wanted: int) -> None:
        for row, entry in enumerate(self.entries):
            if wanted not in (entry.bands, _as_colour(entry.bands)):
                # One TIFF alone may not show whether its last band is alpha; the others do.
                self.entries[row] = again = self._store([self.items[row]], wanted)[0]
                if wanted not in (again.bands, _as_colour(again.bands)):
                    name = name_of(self.items[row], row)
                    raise UserError(
                        f"{name} has {entry.bands} bands where {wanted} are needed. Replace it."
                    )

    def learn_spec(self, rows: np.ndarray) -> InputSpec:
        bands = Counter(_as_colour(self.entries[row].bands) for row in rows).most_common(1)[0][0]
        self._require_bands(bands)
        spec = InputSpec("image", (bands, self.size, self.size))
        spec = with_origins(spec, [self.entries[row].origin for row in rows], self.decoding)
        mean, deviation = pixel_statistics(
            in_units(self._image(row, bands), self.entries[row].origin, spec)
            for row in spread(rows, 128)
        )
        return replace(spec, mean=mean, deviation=deviation)

    def use(self, spec: InputSpec) -> None:
        if spec.decoding != self.decoding:
            self.decoding = spec.decoding
            for decoded in ("entries", "digests"):
                vars(self).pop(decoded, None)
        self._require_bands(spec.shape[0])
        origins = [entry.origin for entry in self.entries]
        check_rescaling(self.items, origins, spec)
        self.dtype = batch_type(origins, spec)
        super().use(spec)

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        bands = self.spec.shape[0]
        images = np.empty((len(rows), self.size, self.size, bands), self.dtype)
        for at, row in enumerate(rows):
            frames = self._image(row, bands)[None]
            images[at] = conform(frames, self.entries[row].origin, self.spec, self.dtype)[0]
        return torch.from_numpy(images).permute(0, 3, 1, 2)

    def close(self) -> None:
        self.file.close()
