"""Video containers, and telling one that is cut off from one whose header overcounts."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from ucvme.datasets.pixels import Frames
from ucvme.datasets.source import check_frame_size, check_length
from ucvme.errors import UserError

MP4_BOXES = b"ftyp moov mdat moof sidx free skip wide uuid".split()
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # failures are reported below


def _riff_chunk(head: bytes) -> int:
    length = int.from_bytes(head[4:8], "little")  # all ones in a file written to a pipe
    return 8 + length if head.startswith(b"RIFF") and length < 2**32 - 1 else 0


def _mp4_box(head: bytes) -> int:
    length = int.from_bytes(head[:4]) if head[4:8] in MP4_BOXES else 0
    return int.from_bytes(head[8:16]) if length == 1 else length


def _matroska_element(head: bytes) -> int:
    if not head.startswith((b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67")):  # header, segment
        return 0
    width = 9 - head[4].bit_length()
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(head[4 : 4 + width]) & unknown
    return 0 if length == unknown else 4 + width + length


def _asf_object(head: bytes) -> int:
    known = head.startswith((b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75"))  # header, data
    return int.from_bytes(head[16:24], "little") if known else 0


# A file is a row of parts, each of which begins with its length in bytes; 0 if it does not say.
PART_LENGTH: dict[str, Callable[[bytes], int]] = {
    ".avi": _riff_chunk,
    ".wmv": _asf_object,
    **dict.fromkeys((".mp4", ".mov", ".m4v", ".3gp"), _mp4_box),
    **dict.fromkeys((".mkv", ".webm"), _matroska_element),
}


def _ends_early(path: Path) -> bool:
    """OpenCV cannot say: it stops in the same way at a cut, an edit and the last frame."""
    part_length, size, position = PART_LENGTH.get(path.suffix.lower()), path.stat().st_size, 0
    with path.open("rb") as file:
        while part_length and position + 24 <= size:
            file.seek(position)
            if not (length := part_length(file.read(24))):
                break
            position += length
    return position > size


def _ends_blank(path: Path) -> bool:
    """A download reserves its space before it fills it."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2048, 0))
        return not any(file.read())


def open_container(path: Path, enough: float | None = None) -> Frames:
    """With `enough`, that share of the frames in its header passes a file unchecked."""
    capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
    promised = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    check_length(promised)
    sides = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
    check_frame_size(*(int(capture.get(side)) for side in sides))

    def frames() -> Iterator[np.ndarray]:
        times = []
        while (result := capture.read())[0]:
            times.append(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            check_length(len(times))
            yield cv2.cvtColor(result[1], cv2.COLOR_BGR2RGB)
        if enough and len(times) >= promised * enough:
            return
        if len(times) >= promised:
            if times and _ends_early(path):  # some counts are worked out from what is left
                raise UserError(f"cut off after {len(times)} frames")
            return
        if _ends_early(path) or _ends_blank(path):
            raise UserError(f"cut off: {len(times)} of {promised} frames")
        if any(capture.grab() for _ in range(min(promised - len(times), 1000))):
            raise UserError(f"damaged after {len(times)} of {promised} frames")
        if times and (span := max(times) - min(times)):  # frames were dropped or trimmed
            video.fps = (len(times) - 1) / span

    video = Frames(frames(), 255, promised, capture.get(cv2.CAP_PROP_FPS))
    return video
