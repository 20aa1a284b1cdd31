"""Finding the files that a table or a folder names."""

import logging
from pathlib import Path

from ucvme.datasets.source import Kind
from ucvme.errors import UserError, listing

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".jp2")
VIDEO_SUFFIXES = (".avi", ".mp4", ".mov", ".mkv", ".webm", ".m4v", ".dcm", ".dicom")
SUFFIXES = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES}
log = logging.getLogger(__name__)


def kind_of(paths: list[Path]) -> Kind:
    """Files with neither kind's suffix go with the rest, and fail there if they are missing."""
    image, video = (
        next((path for path in paths if path.suffix.lower() in suffixes), None)
        for suffixes in SUFFIXES.values()
    )
    if image and video:
        raise UserError(f"{image} is an image and {video} a video. A run takes one kind.")
    return "video" if video else "image"


def files_in(folder: Path, kind: Kind) -> list[str]:
    """The names of a folder's images or videos, sorted."""
    if kind == "table":
        raise UserError(f"{folder} is a folder, but this run takes a table of features.")
    entries = sorted(folder.iterdir())
    names = [
        entry.name
        for entry in entries
        if entry.suffix.lower() in SUFFIXES[kind] and entry.name[0] != "." and not entry.is_dir()
    ]
    if not names:
        raise UserError(f"{folder} holds no {kind} ({listing(SUFFIXES[kind])}).")
    if skipped := len(entries) - len(names):
        log.info("Passed over %d hidden files, folders and other files in %s.", skipped, folder)
    return names
