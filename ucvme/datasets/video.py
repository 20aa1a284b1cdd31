"""Clips of videos: the same span of time at any frame rate, padded where a video is short."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ucvme.datasets.pixels import (
    batch_type,
    check_rescaling,
    conform,
    in_units,
    mean_colour,
    with_origins,
)
from ucvme.datasets.source import DECODING, InputSpec, Source, decode_all, pixel_statistics, spread
from ucvme.datasets.video_files import CachedVideo
from ucvme.setting import Clips


class VideoSource(Source):
    def __init__(self, paths: Sequence[Path], size: int, frames: int, frame_step: int) -> None:
        self.paths, self.decoding = paths, DECODING
        self.shape, self.frame_step = (3, frames, size, size), frame_step

    @cached_property
    def videos(self) -> list[CachedVideo]:
        """Decoded when first needed, so that a saved spec can choose the decoders."""
        decode = partial(CachedVideo.open, size=self.shape[-1], decoding=self.decoding)
        return list(decode_all(self.paths, decode))

    @cached_property
    def digests(self) -> np.ndarray:  # type: ignore[override]
        return np.array([video.digest for video in self.videos], np.uint64)

    def typical_length(self, rows: np.ndarray) -> int:
        return int(np.median([self.videos[row].length for row in rows]))

    def learn_spec(self, rows: np.ndarray) -> InputSpec:
        rates = sorted(self.videos[row].fps for row in rows if self.videos[row].fps > 0)
        fps = rates[len(rates) // 2] if rates else None
        spec = InputSpec("video", self.shape, fps=fps, frame_step=self.frame_step)
        spec = with_origins(spec, [self.videos[row].origin for row in rows], self.decoding)
        sample = (
            in_units(video.frames(spread(np.arange(video.length), 8)), video.origin, spec)
            for video in (self.videos[row] for row in spread(rows, 128))
        )
        mean, deviation = pixel_statistics(sample)
        return replace(spec, mean=mean, deviation=deviation)

    def use(self, spec: InputSpec) -> None:
        if spec.decoding != self.decoding:
            self.decoding = spec.decoding
            for decoded in ("videos", "digests"):
                vars(self).pop(decoded, None)
        origins = [video.origin for video in self.videos]
        check_rescaling(self.paths, origins, spec)
        self.dtype = batch_type(origins, spec)
        super().use(spec)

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
        clips = np.empty((len(wanted), *self.spec.shape[1:], 3), self.dtype)
        for clip, (row, start) in zip(clips, wanted, strict=True):
            video = self.videos[row]
            indices = start + self._offsets(video)
            indices = indices[indices < video.length]
            clip[: len(indices)] = conform(
                video.frames(indices), video.origin, self.spec, self.dtype
            )
            clip[len(indices) :] = mean_colour(self.spec, self.dtype)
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
