"""Which library reads a file, and whether the file holds a still or a video."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from PIL import Image

from ucvme.datasets.dicom import dicom_frame_count
from ucvme.datasets.nifti import open_nifti
from ucvme.datasets.source import Kind
from ucvme.errors import MissingExtra, import_extra

type Format = Literal["picture", "heic", "gif", "container", "dicom", "nifti"]


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


SUFFIXES: dict[Format, tuple[str, ...]] = {
    "picture": _suffixes("jpg jpeg png bmp tif tiff webp pgm ppm jp2 j2k jfif jpe pbm pnm avif"),
    "heic": _suffixes("heic heif hif"),
    "gif": _suffixes("gif"),
    "container": _suffixes("avi mp4 mov mkv webm m4v wmv mpg mpeg mts m2ts flv ogv 3gp"),
    "dicom": _suffixes("dcm dicom ima"),
    "nifti": _suffixes("nii nii.gz"),
}
PICTURE_SUFFIXES = SUFFIXES["picture"] + SUFFIXES["heic"]
CONTAINER_SUFFIXES = SUFFIXES["container"]
STILL_OR_LOOP_SUFFIXES = SUFFIXES["dicom"] + SUFFIXES["nifti"] + SUFFIXES["gif"]


def format_of(path: Path) -> Format | None:
    """By the suffix. Scanners name files `IM_0001` or `1.2.840.7`, so pydicom judges the rest."""
    for name, suffixes in SUFFIXES.items():
        if path.name.lower().endswith(suffixes):
            return name
    with suppress(OSError):
        if find_spec("pydicom") and path.is_file():
            return "dicom" if import_extra("pydicom.misc", "dicom").is_dicom(path) else None
    return None


def _frame_count(path: Path, file_format: Format) -> int:
    if file_format == "gif":
        with Image.open(path) as image:
            return getattr(image, "n_frames", 1)
    return dicom_frame_count(path) if file_format == "dicom" else open_nifti(path).count


def kind_of_file(path: Path, damaged: Kind | None = None) -> Kind | None:
    """None if it holds no pixels. A file whose header cannot be read counts as `damaged`."""
    match file_format := format_of(path):
        case None:
            return None
        case "picture" | "heic":
            return "image"
        case "container":
            return "video"
    try:
        frames = _frame_count(path, file_format)
    except MissingExtra:
        raise
    except Exception:  # decoding reports it, together with all the other bad files
        return damaged
    return "video" if frames > 1 else "image" if frames else None
