"""Decoding a video once, into a cache of resized frames."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ucvme.datasets import first_decoding
from ucvme.datasets.containers import open_container
from ucvme.datasets.dicom import open_dicom
from ucvme.datasets.formats import format_of
from ucvme.datasets.nifti import open_nifti
from ucvme.datasets.pixels import Frames, Origin, digest, pixel_digest, resize, scaled
from ucvme.datasets.source import DECODING
from ucvme.errors import UserError, first_line
from ucvme.files import atomic, cache_folder


def _open(path: Path, decoding: int) -> Frames:
    match format_of(path):
        case "dicom" if decoding == 1:
            return open_dicom(path, first_decoding.dicom_frame)
        case "dicom":
            return open_dicom(path)
        case "nifti":
            return open_nifti(path)
    if decoding == 1:
        return open_container(path, enough=1 if path.suffix.lower() == ".avi" else 0.9)
    return open_container(path)


def decode_video(
    path: Path, size: int, decoding: int = DECODING
) -> tuple[np.ndarray, float, Origin]:
    """[frames, size, size, 3] as uint8, or else as float32 with one band for grey; and the rate."""
    shrink = first_decoding.resize if decoding == 1 else resize
    try:
        video = _open(path, decoding)
        if (first := next(video.pixels, None)) is None:
            raise UserError("empty or not a video")
        if (bands := first.shape[2]) not in (1, 3):
            raise UserError(f"{bands} bands, where a video has 1 or 3")
        deep = scaled(first, video.white).dtype != np.uint8
        frame_type = np.dtype(("f4", (size, size, bands)) if deep else ("u1", (size, size, 3)))
        frames = (shrink(scaled(f, video.white), size) for f in chain([first], video.pixels))
        pixels = np.fromiter(frames, frame_type)
    except UserError:
        raise
    except Exception as error:  # the decoders raise many unrelated types
        raise UserError(f"cut off or unsupported: {first_line(error)}") from None
    return pixels, video.fps, video.origin(first)


@dataclass(frozen=True)
class CachedVideo:
    path: Path
    size: int
    entry: Path
    length: int
    fps: float
    digest: int
    origin: Origin
    decoding: int

    @classmethod
    def open(cls, path: Path, size: int, decoding: int = DECODING) -> "CachedVideo":
        """Decode the file, unless the cache has a whole copy of it as it now is."""
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        name = hashlib.sha256(os.fsencode(f"{decoding} {size} {path.resolve()}")).hexdigest()[:32]
        entry = cache_folder() / f"{name}.safetensors"
        with suppress(OSError, SafetensorError, KeyError), safe_open(entry, "np") as cached:
            facts, length = cached.metadata(), cached.get_slice("frames").get_shape()[0]
            if facts["stamp"] == stamp:
                fps, content, fields = json.loads(facts["video"])
                return cls(path, size, entry, length, fps, content, Origin(*fields), decoding)
        pixels, fps, origin = decode_video(path, size, decoding)
        content = digest(pixels.data.cast("B")) if decoding == 1 else pixel_digest(pixels)
        facts = {"stamp": stamp, "video": json.dumps([fps, content, origin])}
        with atomic(entry) as scratch:
            save_file({"frames": pixels}, scratch, facts)
        return cls(path, size, entry, len(pixels), fps, content, origin, decoding)

    def _read(self, indices: np.ndarray) -> np.ndarray:
        with safe_open(self.entry, "np") as cached:
            frames = cached.get_slice("frames")
            pixels = np.concatenate([frames[index : index + 1] for index in indices.tolist()])
        return pixels if pixels.shape[3] == 3 else pixels.repeat(3, 3)

    def frames(self, indices: np.ndarray) -> np.ndarray:
        try:
            return self._read(indices)
        except (OSError, SafetensorError):  # the cache was cleared or damaged mid-run
            if not self.path.is_file() or self.open(self.path, self.size, self.decoding) != self:
                raise UserError(
                    f"{self.path} vanished or changed. Restore it, then rerun."
                ) from None
            return self._read(indices)
