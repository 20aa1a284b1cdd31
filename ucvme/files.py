"""Writing files so that a crash leaves the old one whole, and the place for caches."""

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has finished."""
    # A folder of its own also holds whatever temporary files the writer makes beside its target.
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
        scratch = Path(folder) / path.name
        scratch.touch()
        usual_mode = scratch.stat().st_mode  # some writers make a file that only its owner can read
        yield scratch
        scratch.chmod(usual_mode)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)


def remove_partial_files(folder: Path) -> None:
    """Delete what `atomic` left behind in a killed process. The caller must own the folder."""
    for leftover in glob.glob(".*.partial", root_dir=folder):  # noqa: PTH207
        shutil.rmtree(folder / leftover)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def cache_folder() -> Path:
    """Decoded inputs live here, apart from any run, and only their owner can read them."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home / "ucvme"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
