"""UTKFace with the UCVME paper's split, as a table of paths and ages."""

import hashlib
import tarfile
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
import pandas as pd
from filelock import FileLock

from ucvme.datasets.tables import read_table
from ucvme.errors import UserError, first_line
from ucvme.files import atomic, cache_folder

SPLIT_URL = (
    "https://raw.githubusercontent.com/xmed-lab/UCVME/"
    "9f27a579cc8cb8806a56b52c3f888b647d22a074/DATA_DIR/FileList.csv"
)
SPLIT_SHA256 = "162e07fb8d37cf6a8a3b0d9928e0cdb448747f8e22ad50306e26169f33330c84"
MAX_MEMBER_BYTES, MAX_ARCHIVE_BYTES = 2**22, 2**32  # a face is 5 kB, and Kaggle's zip 0.4 GB
HOW_TO_GET = (
    "Download UTKFace.tar.gz (Aligned & Cropped Faces) from https://susanqq.github.io/UTKFace, or "
    "the zip of https://www.kaggle.com/datasets/jangedoo/utkface-new. Put it in data/, or give "
    "DATA=<archive or folder>. It is for non-commercial research only."
)


def _split_list(data: Path) -> Path:
    places = [folder / "FileList.csv" for folder in (data, data.parent, cache_folder())]
    path = next((place for place in places if place.is_file()), places[-1])
    try:
        if path.is_file():
            content = path.read_bytes()
        else:
            with urllib.request.urlopen(SPLIT_URL, timeout=30) as response:
                content = response.read(2**22)
    except OSError as error:
        raise UserError(
            f"Could not fetch the split list ({first_line(error)}). Download {SPLIT_URL} and put "
            f"it beside the images, in {data if data.is_dir() else data.parent}."
        ) from None
    if hashlib.sha256(content).hexdigest() != SPLIT_SHA256:
        raise UserError(f"{path} is not the authors' split list. Replace it with {SPLIT_URL}.")
    if not path.is_file():
        with atomic(path) as scratch:
            scratch.write_bytes(content)
    return path


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            yield from ((m.filename, m.file_size, zipped.open(m)) for m in zipped.infolist())
    else:
        with tarfile.open(archive) as tar:
            yield from ((m.name, m.size, tar.extractfile(m) if m.isfile() else None) for m in tar)


def unpack(archive: Path, names: set[str]) -> Path:
    """Copy out the wanted images. Only a wanted name is written, so none can escape the folder."""
    folder, total = cache_folder() / "UTKFace", 0
    folder.mkdir(exist_ok=True)
    stamp = folder / f".{archive.stat().st_size}-{archive.stat().st_mtime_ns}.complete"
    if stamp.exists():
        return folder
    try:
        for name, size, content in _members(archive):
            path, total = PurePosixPath(name), total + size
            wanted = path.name in names and path.parent.name != "crop_part1"
            if total > MAX_ARCHIVE_BYTES or (wanted and size > MAX_MEMBER_BYTES):
                raise UserError(f"{archive} unpacks to far more than UTKFace does. {HOW_TO_GET}")
            if wanted and content:
                (folder / path.name).write_bytes(content.read())
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise UserError(f"{archive} is damaged ({first_line(error)}). {HOW_TO_GET}") from None
    stamp.touch()
    return folder


def _find_images(data: Path) -> Path:
    """The folder of images, or else an archive."""
    if data.is_file():
        return data
    folders = (folder for folder in (data / "UTKFace", data) if any(folder.glob("*.chip.jpg")))
    found = next(folders, None) or min([*data.glob("*.tar.gz"), *data.glob("*.zip")], default=None)
    if found is None:
        raise UserError(f"There are no UTKFace images in {data}. {HOW_TO_GET}")
    return found


def first_of_shuffle(count: int, chosen: int) -> np.ndarray:
    """The papers' labelled subsets: the first of a shuffle by NumPy's legacy generator, seed 0."""
    if chosen > count:
        raise UserError(f"There are only {count} training samples to label, not {chosen}.")
    return np.isin(np.arange(count), np.random.RandomState(0).permutation(count)[:chosen])


def utkface_table(data: Path, labels: int) -> tuple[pd.DataFrame, Path]:
    """The table, with `labels` training labels, and the folder that its paths are relative to."""
    images = _find_images(data)
    listed = read_table(_split_list(data))
    names, split = listed.text("FileName"), listed.text("SPLIT").str.lower()
    known = (split != "train").to_numpy(copy=True)
    known[~known] = first_of_shuffle(int((~known).sum()), labels)
    # The list's own age column is the age less 21. The true one leads the file's name.
    age = names[known].str.split("_").str[0].astype(float)
    table = pd.DataFrame({"image": names, "age": age, "split": split})
    if images.is_dir():
        return table, images
    with FileLock(cache_folder() / "UTKFace.lock"):  # two grids may start at once
        return table, unpack(images, set(names))
