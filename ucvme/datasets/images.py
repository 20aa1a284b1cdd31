"""Images, decoded and resized once into a scratch file, so that memory stays bounded."""

import hashlib
import io
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import tifffile
import torch
from PIL import Image
from torch import Tensor

from ucvme.datasets.source import (
    InputSpec,
    Source,
    check_frame_size,
    decode_all,
    pixel_statistics,
    spread,
)
from ucvme.errors import UserError
from ucvme.files import cache_folder

MAX_IMAGE_BYTES = 2**31
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # failures are reported below


def _multiband_tiff(data: bytes) -> np.ndarray | None:
    """All bands of a TIFF that OpenCV would cut down; None for an ordinary picture."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        check_frame_size(page.imagewidth, page.imagelength)
        if series.nbytes > MAX_IMAGE_BYTES:
            raise UserError(f"over the limit of {MAX_IMAGE_BYTES >> 30} GiB decoded")
        bands = series.size // (page.imagewidth * page.imagelength)
        has_alpha = bands in (2, 4) and any(page.extrasamples) and page.bitspersample == 8
        is_colour = bands == 3 and page.photometric > 1 and page.planarconfig == 1
        if bands == 1 or has_alpha or is_colour:
            return None
        spatial = [series.axes.index(axis) for axis in "YX"]
        pixels = np.moveaxis(series.asarray(), spatial, [0, 1])
        if series.axes == "QYX" and page.samplesperpixel == 1 and page.imagewidth < bands:
            pixels = series.asarray()  # [height, width, bands], saved as a stack of pages
        return pixels.reshape(*pixels.shape[:2], -1)


def _pixels(data: bytes) -> np.ndarray:
    if data.startswith(TIFF_SIGNATURES):
        if (bands := _multiband_tiff(data)) is not None:
            return bands
    else:
        check_frame_size(*Image.open(io.BytesIO(data)).size)  # reads the header alone
    # imdecode refuses a cut-off JPEG, which imread would pad with grey. These flags keep the
    # bit depth, apply EXIF rotation and drop alpha.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if pixels is None:
        raise UserError("cut off or not an image")
    return pixels[..., None] if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """[height, width, bands] to [size, size, bands]."""
    if pixels.shape[:2] == (size, size):
        return pixels
    method = cv2.INTER_AREA if max(pixels.shape[:2]) > size else cv2.INTER_LINEAR
    fours = (pixels[..., band : band + 4] for band in range(0, pixels.shape[2], 4))  # OpenCV's most
    return np.dstack([cv2.resize(part, (size, size), interpolation=method) for part in fours])


def digest(data: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def decode_image(path: Path, size: int) -> tuple[np.ndarray, int]:
    """[size, size, bands], as uint8 or else as float32, and a digest of the file."""
    if not 0 < path.stat().st_size <= MAX_IMAGE_BYTES:
        raise UserError(f"empty, or over the limit of {MAX_IMAGE_BYTES >> 30} GiB")
    data = path.read_bytes()
    try:
        pixels = _pixels(data)
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError("far over the limit on pixels") from None
    except Exception:  # three decoders, each with its own types for a bad file
        raise UserError("cut off or not an image") from None
    if pixels.dtype != np.uint8:
        top = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "ui" else 1
        pixels = pixels.astype(np.float32) / top
        if not np.isfinite(pixels).all():
            raise UserError("holds NaN or infinite pixels")
    return resize(pixels, size), digest(data)


def _unit_range(pixels: np.ndarray) -> np.ndarray:
    return pixels.astype(np.float32) / 255 if pixels.dtype == np.uint8 else pixels


class ImageSource(Source):
    def __init__(self, paths: Sequence[Path], size: int) -> None:
        self.paths, self.size = paths, size
        # It has no name on disk, so it vanishes with the process, however that ends.
        self.file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        self.entries: list[tuple[int, np.dtype, int]] = []
        digests = []
        for pixels, content in decode_all(paths, partial(decode_image, size=size)):
            self.entries.append((self.file.tell(), pixels.dtype, pixels.shape[2]))
            self.file.write(pixels.tobytes())
            digests.append(content)
        self.digests = np.array(digests, np.uint64)

    def _image(self, row: int, bands: int) -> np.ndarray:
        offset, dtype, own_bands = self.entries[row]
        self.file.seek(offset)
        pixels = np.frombuffer(self.file.read(self.size**2 * own_bands * dtype.itemsize), dtype)
        return np.broadcast_to(pixels.reshape(self.size, self.size, -1), (*[self.size] * 2, bands))

    def _check_bands(self, wanted: int) -> None:
        for path, (_, _, bands) in zip(self.paths, self.entries, strict=True):
            if bands != wanted and (bands, wanted) != (1, 3):
                raise UserError(f"{path} has {bands} bands where {wanted} are needed. Replace it.")

    def learn_spec(self, rows: np.ndarray) -> InputSpec:
        bands = max(self.entries[row][2] for row in rows)
        bands = 3 if bands == 1 else bands  # pretrained encoders take grey as colour
        self._check_bands(bands)
        sample = (_unit_range(self._image(row, bands)) for row in spread(rows, 128))
        return InputSpec("image", (bands, self.size, self.size), *pixel_statistics(sample))

    def use(self, spec: InputSpec) -> None:
        self._check_bands(spec.shape[0])
        super().use(spec)

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        images = [self._image(row, self.spec.shape[0]) for row in rows]
        if any(image.dtype != np.uint8 for image in images):
            images = [_unit_range(image) for image in images]
        return torch.from_numpy(np.ascontiguousarray(np.stack(images))).permute(0, 3, 1, 2)

    def close(self) -> None:
        self.file.close()
