"""Finding the files that a table or a folder names."""

import logging
from pathlib import Path

from ucvme.datasets.source import Kind
from ucvme.datasets.tables import Table
from ucvme.errors import UserError, listing

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".jp2")
VIDEO_SUFFIXES = (".avi", ".mp4", ".mov", ".mkv", ".webm", ".m4v", ".dcm", ".dicom")
SUFFIXES = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES}
log = logging.getLogger(__name__)


def locate(root: Path, name: str) -> Path:
    """EchoNet lists its videos without their folder, and mostly without their suffix."""
    name = name.replace("\\", "/")
    if name.lower().endswith(IMAGE_SUFFIXES):
        return root / name
    places = (folder / (name + end) for folder in (root, root / "Videos") for end in ("", ".avi"))
    return next((path for path in places if _is_file(path)), root / name)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # free text can be too long for a file name
        return False


def path_column(table: Table, candidates: list[str], root: Path) -> str | None:
    """The one column that holds paths of images or videos, if there is one."""

    def holds_paths(column: str) -> bool:
        names = [name for name in head.text(column) if name]
        found = (str(locate(root, name)).lower() for name in names)
        return 2 * sum(path.endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES) for path in found) > len(
            names
        )

    head = table.rows(slice(20))
    columns = [c for c in candidates if table.frame[c].dtype.kind == "O" and holds_paths(c)]
    if len(columns) > 1:
        raise UserError(f"Several columns hold paths ({listing(columns)}). Choose with --input.")
    return columns[0] if columns else None


def paths_in(table: Table, column: str, root: Path) -> list[Path]:
    names = table.text(column)
    table.refuse(column, (names == "").to_numpy(), "Give a path, or remove the row.")
    return [locate(root, name) for name in names]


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
