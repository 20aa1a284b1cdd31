"""Finding the column that names files, and the files that it names."""

import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import pandas as pd

from ucvme.datasets.paths import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from ucvme.datasets.tables import Table
from ucvme.errors import UserError, listing

MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
MOST_FOLDERS, ROWS_TRIED = 100, 20


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # free text can be too long for a file name
        return False


def _entries(folder: Path) -> tuple[list[str], list[str]]:
    """The visible sub-folders and files; none if the folder cannot be read."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    return sorted(n for n in folders if n[0] != "."), sorted(n for n in files if n[0] != ".")


class Finder:
    """Lists leave out a file's suffix, its folder, or both: EchoNet's, and most of Kaggle's."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listed: dict[Path, dict[str, list[str]]] = {}

    @cached_property
    def _folders(self) -> list[Path]:
        names = sorted(_entries(self.root)[0], key=lambda name: name != "Videos")
        return [self.root / name for name in names[:MOST_FOLDERS]]

    def _by_stem(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listed:
            stems = self._listed[folder] = {}
            for file in _entries(folder)[1]:
                for stem in {file, file.removesuffix(".gz").rpartition(".")[0]}:
                    stems.setdefault(stem, []).append(file)
        return self._listed[folder]

    def _within(self, folder: Path, name: str) -> Iterator[Path]:
        parent, _, stem = name.rpartition("/")
        folder = folder / parent if parent else folder
        return (folder / file for file in self._by_stem(folder).get(stem, []) if stem)

    def matches(self, name: str) -> list[Path]:
        """The files that `name` could mean, with pictures and videos ahead of their notes."""
        if "\0" in name:
            return []
        if _is_file(self.root / name):
            return [self.root / name]
        near = list(self._within(self.root, name))
        if media := [path for path in near if path.name.lower().endswith(MEDIA_SUFFIXES)]:
            return media
        below = [path for folder in self._folders for path in self._within(folder, name)]
        media = [path for path in below if path.name.lower().endswith(MEDIA_SUFFIXES)]
        listed_by_echonet = [path for path in media if path.parent.name == "Videos"]
        return listed_by_echonet or media or near or below

    def locate(self, name: str) -> Path:
        """A file that is not found is reported with the others, when they are read."""
        if name.lower().endswith(IMAGE_SUFFIXES) and "/" in name:
            return self.root / name
        found = self.matches(name)
        if len(found) > 1:
            raise UserError(
                f"{name!r} could be {listing(found, 3)}. Give the whole path, or set --root."
            )
        return found[0] if found else self.root / name


def _names(table: Table, column: str) -> pd.Series:
    names = table.text(column).str.replace("\\", "/")
    return names.str.removesuffix(".0") if table.cells(column).dtype.kind == "f" else names


def path_column(table: Table, candidates: list[str], root: Path) -> str | None:
    """The one column that names files, if there is one."""
    head, finder = table.rows(slice(1000)), Finder(root)

    def certainty(column: str) -> int:
        """2 for paths, 1 for the stems of files, and 0 for anything else."""
        sample = table.sample(column)
        if not len(sample) or sample.str.fullmatch(r"[+-]?\d*[.,]\d*[1-9]\d*|-\d+").any():
            return 0
        if sample.str.endswith(MEDIA_SUFFIXES).mean() > 0.5:
            return 2
        names = list(islice(filter(None, _names(head, column).unique()), ROWS_TRIED))
        # Ages and classes repeat, and can match the names of numbered files by chance.
        is_varied = sample.nunique() > (0.9 if sample.str.isdigit().all() else 0.2) * len(sample)
        if not is_varied and not sample.str.contains(r"[/\\]|\.[a-z]").all():
            return 0
        found = [(name, files[0]) for name in names if (files := finder.matches(name))]
        if 2 * len(found) <= len(names):
            return 0
        return 2 if all("." in name and path.name in name for name, path in found) else 1

    scores = {column: certainty(column) for column in candidates}
    best = max([1, *scores.values()])
    columns = [column for column, score in scores.items() if score == best]
    if len(columns) > 1:
        raise UserError(f"Several columns hold paths ({listing(columns)}). Choose with --input.")
    return columns[0] if columns else None


def paths_in(table: Table, column: str, root: Path) -> list[Path]:
    names, finder = _names(table, column), Finder(root)
    table.refuse(column, (names == "").to_numpy(), "Give a path, or remove the row.")
    return [finder.locate(name) for name in names]
