"""Decoding 1, for the runs trained with it. Any change here would change their predictions."""

import io
from typing import Any

import cv2
import numpy as np
import tifffile
from PIL import Image

from ucvme.datasets.image_files import opencv_pixels
from ucvme.datasets.source import check_decoded_bytes, check_frame_size
from ucvme.errors import import_extra

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _multiband_tiff(data: bytes) -> np.ndarray | None:
    """All bands of a TIFF that OpenCV would cut down; None for an ordinary picture."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        check_frame_size(page.imagewidth, page.imagelength)
        check_decoded_bytes(series.nbytes)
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


def image_pixels(data: bytes) -> np.ndarray:
    if data.startswith(TIFF_SIGNATURES):
        if (bands := _multiband_tiff(data)) is not None:
            return bands
    else:
        check_frame_size(*Image.open(io.BytesIO(data)).size)  # reads the header alone
    return opencv_pixels(data)


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """[height, width, bands] to [size, size, bands]."""
    if pixels.shape[:2] == (size, size):
        return pixels
    method = cv2.INTER_AREA if max(pixels.shape[:2]) > size else cv2.INTER_LINEAR
    fours = (pixels[..., band : band + 4] for band in range(0, pixels.shape[2], 4))  # OpenCV's most
    return np.dstack([cv2.resize(part, (size, size), interpolation=method) for part in fours])


def dicom_frame(stored: np.ndarray, header: Any) -> np.ndarray:
    """Stored values, squeezed into 8 bits."""
    frame, top = stored, 2 ** (header.BitsStored - header.PixelRepresentation) - 1
    if header.PhotometricInterpretation == "PALETTE COLOR":
        frame = import_extra("pydicom.pixels", "dicom").apply_color_lut(frame, header)
        top = np.iinfo(frame.dtype).max
    if top != 255:
        frame = (frame * (255 / top)).round().clip(0, 255)
    if header.PhotometricInterpretation == "MONOCHROME1":
        frame = 255 - frame
    return np.atleast_3d(frame.astype(np.uint8))
