"""Finding the files that a table or a folder names."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np

from ucvme.datasets.formats import (
    CONTAINER_SUFFIXES,
    PICTURE_SUFFIXES,
    STILL_OR_LOOP_SUFFIXES,
    format_of,
    kind_of_file,
)
from ucvme.datasets.source import Kind, spread
from ucvme.errors import UserError, import_extra, listing

IMAGE_SUFFIXES = PICTURE_SUFFIXES
VIDEO_SUFFIXES = CONTAINER_SUFFIXES + STILL_OR_LOOP_SUFFIXES
log = logging.getLogger(__name__)


def kind_of(paths: list[Path]) -> Kind:
    """Files that show no kind go with the rest, and fail there if they cannot be read."""
    image, video = (
        next((path for path in paths if path.suffix.lower() in suffixes), None)
        for suffixes in (PICTURE_SUFFIXES, CONTAINER_SUFFIXES)
    )
    if image and video:
        raise UserError(f"{image} is an image and {video} a video. A run takes one kind.")
    if video:
        return "video"
    sample = spread(np.arange(len(paths)), 201)  # reading every header would be slow
    kinds = Counter(kind_of_file(paths[row]) for row in sample)
    return "video" if kinds["video"] >= max(kinds["image"], 1) else "image"


def files_in(folder: Path, kind: Kind) -> list[str]:
    """The names of a folder's images or videos, sorted."""
    if kind == "table":
        raise UserError(f"{folder} is a folder, but this run takes a table of features.")
    entries = sorted(folder.iterdir())
    visible = [entry for entry in entries if entry.name[0] != "." and not entry.is_dir()]
    names = [entry.name for entry in visible if kind_of_file(entry, damaged=kind) == kind]
    if not names and kind == "video":  # a video run can be trained on loops of one frame
        names = [e.name for e in visible if format_of(e) == "dicom" and kind_of_file(e)]
    if not names:
        if any(format_of(entry) is None and not entry.suffix for entry in visible):
            import_extra("pydicom", "dicom")  # scanners write files with no suffix
        suffixes = IMAGE_SUFFIXES if kind == "image" else VIDEO_SUFFIXES
        raise UserError(f"{folder} holds no {kind} ({listing(suffixes)}).")
    if skipped := len(entries) - len(names):
        log.info("Passed over %d hidden files, folders and other files in %s.", skipped, folder)
    return names
