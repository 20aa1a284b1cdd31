"""Pixels between a decoder and a batch: their scale, shape, gaps and digest."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image

from ucvme.datasets.source import InputSpec
from ucvme.errors import listing

type Rescaling = Literal["applied", "undeclared"] | None
log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """What scaling and resizing a file's pixels loses."""

    aspect: float  # width / height
    white: int | None  # the stored value of white; None for measurements, which have no such thing
    rescaling: Rescaling = None  # of a DICOM's stored values


@dataclass
class Frames:
    """What a decoder gives. A still has one frame."""

    pixels: Iterator[np.ndarray]  # each [height, width, bands], with NaN where missing
    white: int | None
    count: int = 1
    fps: float = 0  # 0 if unknown
    rescaling: Rescaling = None

    @classmethod
    def still(cls, pixels: np.ndarray) -> "Frames":
        return cls(iter([pixels]), white_in(pixels, pixels.dtype))

    def origin(self, frame: np.ndarray) -> Origin:
        return Origin(frame.shape[1] / frame.shape[0], self.white, self.rescaling)


def white_of(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "ui" else 1


def white_in(pixels: np.ndarray, stored: np.dtype) -> int | None:
    """Floats far outside 0..1, and integers of types that no picture uses, are measurements."""
    if stored.kind == "f":
        return None if (np.abs(pixels) > 2).any() else 1
    return white_of(stored) if stored.itemsize <= 2 and stored.kind != "i" else None


def scaled(pixels: np.ndarray, white: int | None) -> np.ndarray:
    """8-bit pixels as they are; others as float32, with white at 1."""
    if pixels.dtype == np.uint8 and white == 255:
        return pixels
    with np.errstate(over="ignore"):
        pixels = pixels.astype(np.float32) / (white or 1)
    pixels[np.isinf(pixels)] = np.nan
    return pixels


def digest(data: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def pixel_digest(pixels: np.ndarray) -> int:
    """Equal for equal [..., bands] values, whatever type holds them, and for grey as colour."""
    if pixels.shape[-1] == 3 and all(
        np.array_equal(pixels[..., 0], pixels[..., b]) for b in (1, 2)
    ):
        pixels = pixels[..., :1]
    if pixels.dtype != np.uint8:
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = pixels.astype(np.uint8)
            pixels = narrow if np.array_equal(narrow, pixels) else pixels.astype(np.float32)
    content = digest(np.ascontiguousarray(pixels).data.cast("B"))
    return digest(f"{pixels.shape} {content}".encode())


def _filled(pixels: np.ndarray, default: Sequence[float] | float) -> np.ndarray:
    """Gaps take the mean of the rest of their band, so that they do not shift its level."""
    missing = np.isnan(pixels)
    if not missing.any():
        return pixels
    axes = tuple(range(pixels.ndim - 1))
    counts = (~missing).sum(axes)
    means = np.where(counts, np.nansum(pixels, axes, float) / np.maximum(counts, 1), default)
    return np.where(missing, means.astype(pixels.dtype), pixels)


def _resampled(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    # OpenCV's area averaging is a box filter, which lets fine stripes through as coarse ones.
    shrinks = pixels.shape[0] > height or pixels.shape[1] > width
    method = Image.Resampling.LANCZOS if shrinks else Image.Resampling.BILINEAR
    colour = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    planes = [pixels] if colour else list(np.moveaxis(pixels, 2, 0))
    resized = [np.asarray(Image.fromarray(p).resize((width, height), method)) for p in planes]
    return np.dstack(resized)


def resize(pixels: np.ndarray, height: int, width: int | None = None) -> np.ndarray:
    """[height, width, bands], as uint8 or float32, to a square unless `width` is given."""
    width = width or height
    if pixels.shape[:2] == (height, width):
        return pixels
    if pixels.dtype == np.uint8 or not (missing := np.isnan(pixels)).any():
        return _resampled(pixels, height, width)
    resized = _resampled(_filled(pixels, 0), height, width)
    for band in range(pixels.shape[2]):
        gaps = missing[..., band].astype(np.float32)
        share = cv2.resize(gaps, (width, height), interpolation=cv2.INTER_AREA)
        resized[share > 0.5, band] = np.nan
    return resized


def with_origins(spec: InputSpec, origins: Sequence[Origin], decoding: int) -> InputSpec:
    """Add what the training files have in common."""
    if decoding == 1:
        return spec
    white = Counter(origin.white for origin in origins).most_common(1)[0][0]
    # Between the quartiles: the shape of most pictures, if they share one.
    aspect = np.sqrt(np.quantile([origin.aspect for origin in origins], [0.25, 0.75]).prod())
    return replace(
        spec,
        decoding=decoding,
        aspect=float(aspect),
        white=white,
        eight_bit=white == 255 and spec.shape[0] == 3,
        rescaled=all(origin.rescaling == "applied" for origin in origins),
    )


def check_rescaling(
    items: Sequence[Path | np.ndarray], origins: Sequence[Origin], spec: InputSpec
) -> None:
    """Only the user can tell whether such files hold true values or have lost their tags."""
    bare = [i for i, o in zip(items, origins, strict=True) if o.rescaling == "undeclared"]
    if spec.rescaled and bare:
        log.warning(
            "The training files had a rescale slope and intercept, and these have none, so their "
            "stored values are taken as they are: %s.",
            listing(bare, 3),
        )


def _gain(origin: Origin, spec: InputSpec) -> float:
    """Equal values stay equal, but between an 8-bit and a deeper picture, white stays white."""
    if spec.decoding == 1:
        return 1 if origin.white else 1 / 255
    if origin.white and spec.white and 255 in (origin.white, spec.white):
        return 1
    return (origin.white or 1) / (spec.white or 1)


def in_units(pixels: np.ndarray, origin: Origin, spec: InputSpec) -> np.ndarray:
    """As float32, on the scale that the run's statistics refer to."""
    top = 255 if pixels.dtype == np.uint8 else 1
    return pixels.astype(np.float32) * (_gain(origin, spec) / top)


def batch_type(origins: Sequence[Origin], spec: InputSpec) -> np.dtype:
    narrow = all(origin.white == 255 for origin in origins) and _gain(Origin(1, 255), spec) == 1
    in_range = all(0 <= mean <= 1 for mean in spec.mean)  # padding must fit as well
    return np.dtype(np.uint8 if narrow and in_range else np.float32)


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ((values * 255).round().clip(0, 255) if dtype == np.uint8 else values).astype(dtype)


def mean_colour(spec: InputSpec, dtype: np.dtype) -> np.ndarray:
    return _as_type(np.array(spec.mean), dtype)


def conform(frames: np.ndarray, origin: Origin, spec: InputSpec, dtype: np.dtype) -> np.ndarray:
    """Decoded [frames, size, size, bands] squares, in the run's units and proportions."""
    if not frames.dtype == dtype == np.uint8:
        frames = _as_type(_filled(in_units(frames, origin, spec), spec.mean), dtype)
    size, ratio = frames.shape[1], origin.aspect / (spec.aspect or origin.aspect)
    height, width = (max(round(size * min(share, 1)), 1) for share in (1 / ratio, ratio))
    if height == width == size:
        return frames
    # Decoding stretched each file to a square. Undo as much as it differs from the run's shape.
    top, left = (size - height) // 2, (size - width) // 2
    padded = np.empty(frames.shape, dtype)
    padded[:] = mean_colour(spec, dtype)
    for frame, canvas in zip(frames, padded, strict=True):
        canvas[top : top + height, left : left + width] = resize(frame, height, width)
    return padded
