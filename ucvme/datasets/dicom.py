"""DICOM stills and cine loops, as the values that their stored numbers stand for."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ucvme.datasets.pixels import Frames, Rescaling
from ucvme.datasets.source import check_frame_size, check_length
from ucvme.errors import MissingExtra, UserError, import_extra


def _pydicom() -> ModuleType:
    return import_extra("pydicom", "dicom")


def _count(header: Any) -> int:
    return int(header.get("NumberOfFrames") or 1) if "Rows" in header else 0


def dicom_frame_count(path: Path) -> int:
    """0 for a report, a plan or a directory."""
    header = _pydicom().dcmread(path, stop_before_pixels=True)
    if not len(header):
        raise UserError("cut off")
    return _count(header)


def _modality_tags(header: Any, frame: int) -> Any:
    """Enhanced DICOM keeps its rescaling in functional groups, for each frame or for all."""
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]
    found = (tags for group in groups for tags in group.get("PixelValueTransformationSequence", []))
    return next(found, header)


def _rescaling(header: Any) -> Rescaling:
    tags = _modality_tags(header, 0)
    slope, intercept = tags.get("RescaleSlope"), tags.get("RescaleIntercept")
    if tags.get("ModalityLUTSequence"):
        return "applied"
    if slope is None or intercept is None:
        return None if header.get("PixelRepresentation") else "undeclared"
    return None if (slope, intercept) == (1, 0) else "applied"


def _white(header: Any, rescaled: bool) -> int | None:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return 255
    if header.SamplesPerPixel == 3:
        return 2**header.BitsStored - 1
    plain = header.get("BitsStored") == 8 and not header.PixelRepresentation
    return 255 if plain and not rescaled else None


def _values(stored: np.ndarray, header: Any, frame: int) -> np.ndarray:
    pixels, tags = _pydicom().pixels, _modality_tags(header, frame)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, header)[..., :3]
        return (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
    if header.SamplesPerPixel == 3:
        return stored

    def modality(numbers: np.ndarray) -> np.ndarray:
        blank = not tags.get("ModalityLUTSequence") and None in (
            tags.get("RescaleSlope"),
            tags.get("RescaleIntercept"),
        )
        return numbers if blank else pixels.apply_modality_lut(numbers, tags)

    values = modality(stored) * float(header.get("DoseGridScaling") or 1)
    if header.PhotometricInterpretation == "MONOCHROME1":
        # Mirrored within the range that can be stored. pydicom's presentation LUT mirrors about
        # each picture's own maximum, which would make equal values differ between pictures.
        low = -header.PixelRepresentation * 2 ** (header.BitsStored - 1)
        ends = modality(np.array([low, low + 2**header.BitsStored - 1]))
        values = ends.sum(dtype=float) - values
    return values


def _frame_rate(header: Any) -> float:
    gaps = np.atleast_1d(np.array(header.get("FrameTimeVector") or [], float))[1:]
    milliseconds = float(header.get("FrameTime") or (gaps.mean() if len(gaps) else 0))
    rate = header.get("CineRate") or header.get("RecommendedDisplayFrameRate") or 0
    return 1000 / milliseconds if milliseconds else float(rate)


def _stored_frames(path: Path, header: Any) -> Iterator[np.ndarray]:
    pydicom, syntax = _pydicom(), header.file_meta.TransferSyntaxUID
    try:
        decoder = pydicom.pixels.get_decoder(syntax)
    except NotImplementedError:
        raise UserError(f"{syntax.name} has no decoder; export it uncompressed") from None
    # Pillow is the fastest on the commonest ultrasound files, and cannot read 12-bit JPEG.
    plugin = "pillow" if syntax == pydicom.uid.JPEGBaseline8Bit else ""
    deep_jpeg = syntax == pydicom.uid.JPEGExtended12Bit and header.BitsStored > 8
    if not decoder.is_available or (deep_jpeg and not find_spec("libjpeg")):
        raise MissingExtra.of(f"a decoder for {syntax.name}", "dicom")
    source = pydicom.dcmread(path) if syntax.is_deflated else path  # which cannot be streamed
    return pydicom.pixels.iter_pixels(source, decoding_plugin=plugin)  # converts YBR to RGB


def open_dicom(
    path: Path, to_bytes: Callable[[np.ndarray, Any], np.ndarray] | None = None
) -> Frames:
    """`to_bytes` replaces the conversion of a stored frame, given the header, to its values."""
    header = _pydicom().dcmread(path, stop_before_pixels=True)
    if not (count := _count(header)):
        raise UserError("cut off, or a DICOM file with no picture in it")
    check_length(count)
    check_frame_size(header.Columns, header.Rows)
    stored, fps = _stored_frames(path, header), _frame_rate(header)
    if to_bytes:
        return Frames((to_bytes(frame, header) for frame in stored), 255, count, fps)
    rescaling = _rescaling(header)
    white = _white(header, rescaling == "applied" or "DoseGridScaling" in header)
    values = (np.atleast_3d(_values(frame, header, at)) for at, frame in enumerate(stored))
    if white == 255:
        values = (frame.astype(np.uint8, copy=False) for frame in values)
    return Frames(values, white, count, fps, rescaling)
