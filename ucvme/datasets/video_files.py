"""Decoding a video once, into a cache of resized uint8 frames."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ucvme.datasets.images import digest, resize
from ucvme.datasets.source import check_frame_size
from ucvme.errors import UserError, first_line, import_extra
from ucvme.files import atomic, cache_folder

MAX_FRAMES = 100_000
DICOM_SUFFIXES = (".dcm", ".dicom")
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # failures are reported below

Decoded = tuple[Iterator[np.ndarray], float]  # RGB frames, and their rate or 0 if unknown


def _check_length(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise UserError(f"over the limit of {MAX_FRAMES:,} frames")


def _open_container(path: Path) -> Decoded:
    capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
    promised = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    _check_length(promised)
    sides = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
    check_frame_size(*(int(capture.get(side)) for side in sides))

    def frames() -> Iterator[np.ndarray]:
        count = 0
        while (result := capture.read())[0]:
            count += 1
            _check_length(count)
            yield cv2.cvtColor(result[1], cv2.COLOR_BGR2RGB)
        # An AVI's header counts its frames exactly. Other containers may only estimate.
        if count < promised * (1 if path.suffix.lower() == ".avi" else 0.9):
            raise UserError(f"cut off: {count} of {promised} frames")

    return frames(), capture.get(cv2.CAP_PROP_FPS)


def _open_dicom(path: Path) -> Decoded:
    pydicom = import_extra("pydicom", "dicom")
    header = pydicom.dcmread(path, stop_before_pixels=True)
    _check_length(int(header.get("NumberOfFrames") or 1))
    check_frame_size(header.Columns, header.Rows)

    def frames() -> Iterator[np.ndarray]:
        for frame in pydicom.pixels.iter_pixels(path):  # converts YBR to RGB
            top = 2 ** (header.BitsStored - header.PixelRepresentation) - 1
            if header.PhotometricInterpretation == "PALETTE COLOR":
                frame = pydicom.pixels.apply_color_lut(frame, header)
                top = np.iinfo(frame.dtype).max
            if top != 255:
                frame = (frame * (255 / top)).round().clip(0, 255)
            if header.PhotometricInterpretation == "MONOCHROME1":
                frame = 255 - frame
            frame = frame.astype(np.uint8)
            yield frame if frame.ndim == 3 else np.dstack([frame] * 3)

    milliseconds = float(header.get("FrameTime") or 0)
    rate = header.get("CineRate") or header.get("RecommendedDisplayFrameRate") or 0
    return frames(), 1000 / milliseconds if milliseconds else float(rate)


def decode_video(path: Path, size: int) -> tuple[np.ndarray, float]:
    """[frames, size, size, 3] and the frame rate."""
    try:
        opener = _open_dicom if path.suffix.lower() in DICOM_SUFFIXES else _open_container
        frames, fps = opener(path)
        frame_type = np.dtype((np.uint8, (size, size, 3)))
        pixels = np.fromiter((resize(frame, size) for frame in frames), frame_type)
    except UserError:
        raise
    except Exception as error:  # pydicom and its decoders raise many unrelated types
        raise UserError(f"cut off or not a video: {first_line(error)}") from None
    if not len(pixels):
        raise UserError("empty or not a video")
    return pixels, fps


@dataclass(frozen=True)
class CachedVideo:
    path: Path
    size: int
    entry: Path
    length: int
    fps: float
    digest: int

    @classmethod
    def open(cls, path: Path, size: int) -> "CachedVideo":
        """Decode the file, unless the cache has a whole copy of it as it now is."""
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        name = hashlib.sha256(os.fsencode(f"{size} {path.resolve()}")).hexdigest()[:32]
        entry = cache_folder() / f"{name}.safetensors"
        with suppress(OSError, SafetensorError, KeyError), safe_open(entry, "np") as cached:
            facts, length = cached.metadata(), cached.get_slice("frames").get_shape()[0]
            if facts["stamp"] == stamp:
                return cls(path, size, entry, length, float(facts["fps"]), int(facts["digest"]))
        pixels, fps = decode_video(path, size)
        content = digest(pixels.data.cast("B"))
        facts = {"stamp": stamp, "fps": str(fps), "digest": str(content)}
        with atomic(entry) as scratch:
            save_file({"frames": pixels}, scratch, facts)
        return cls(path, size, entry, len(pixels), fps, content)

    def _read(self, indices: np.ndarray) -> np.ndarray:
        with safe_open(self.entry, "np") as cached:
            frames = cached.get_slice("frames")
            return np.concatenate([frames[index : index + 1] for index in indices.tolist()])

    def frames(self, indices: np.ndarray) -> np.ndarray:
        try:
            return self._read(indices)
        except (OSError, SafetensorError):  # the cache was cleared or damaged mid-run
            if not self.path.is_file() or self.open(self.path, self.size) != self:
                raise UserError(
                    f"{self.path} vanished or changed. Restore it, then rerun."
                ) from None
            return self._read(indices)
