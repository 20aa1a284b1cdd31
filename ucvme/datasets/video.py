"""Clips of videos: the same span of time at any frame rate, padded where a video is short."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ucvme.config import Clips
from ucvme.datasets.source import InputSpec, Source, decode_all, pixel_statistics, spread
from ucvme.datasets.video_files import CachedVideo


class VideoSource(Source):
    def __init__(self, paths: Sequence[Path], size: int, frames: int, frame_step: int) -> None:
        self.videos = list(decode_all(paths, partial(CachedVideo.open, size=size)))
        self.digests = np.array([video.digest for video in self.videos], np.uint64)
        self.shape, self.frame_step = (3, frames, size, size), frame_step

    def typical_length(self, rows: np.ndarray) -> int:
        return int(np.median([self.videos[row].length for row in rows]))

    def learn_spec(self, rows: np.ndarray) -> InputSpec:
        videos = (self.videos[row] for row in spread(rows, 128))
        sample = (video.frames(spread(np.arange(video.length), 8)) / 255 for video in videos)
        rates = sorted(self.videos[row].fps for row in rows if self.videos[row].fps > 0)
        fps = rates[len(rates) // 2] if rates else None
        return InputSpec("video", self.shape, *pixel_statistics(sample), fps, self.frame_step)

    def _offsets(self, video: CachedVideo) -> np.ndarray:
        speed = video.fps / self.spec.fps if video.fps > 0 and self.spec.fps else 1
        return (np.arange(self.spec.shape[1]) * self.spec.frame_step * speed).round().astype(int)

    def starts(self, row: int, clips: Clips | np.random.Generator = "all") -> np.ndarray:
        """Every frame at which a whole clip fits, the middles of equal shares, or a random one."""
        video = self.videos[row]
        count = max(video.length - self._offsets(video)[-1], 1)
        if isinstance(clips, np.random.Generator):
            return clips.integers(count, size=1)
        if clips == "all" or clips >= count:
            return np.arange(count)
        return ((np.arange(clips) + 0.5) * count / clips).astype(int)

    def _clips(self, wanted: Sequence[tuple[int, int]]) -> Tensor:
        clips = np.empty((len(wanted), *self.spec.shape[1:], 3), np.uint8)
        for clip, (row, start) in zip(clips, wanted, strict=True):
            video = self.videos[row]
            indices = start + self._offsets(video)
            indices = indices[indices < video.length]
            clip[: len(indices)] = video.frames(indices)
            clip[len(indices) :] = np.round(np.multiply(self.spec.mean, 255))
        return torch.from_numpy(clips).permute(0, 4, 1, 2, 3)

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return self._clips([(row, self.starts(row, rng or 1)[0]) for row in rows])

    def scoring_batches(
        self, rows: np.ndarray, size: int, clips: Clips | np.random.Generator
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        every = ((at, start) for at, row in enumerate(rows) for start in self.starts(row, clips))
        while chunk := list(islice(every, size)):
            positions = np.array([at for at, _ in chunk])
            yield positions, self._clips([(rows[at], start) for at, start in chunk])
