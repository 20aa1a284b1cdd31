"""Synthetic echocardiograms in EchoNet-Dynamic's layout: a beating ventricle in a speckled sector.

They test the video path. They say nothing about accuracy on real hearts.
"""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from ucvme.datasets.tables import write_csv
from ucvme.progress import progress_bar

SIDE, DISKS, CM_PER_PIXEL = 112, 20, 0.16


@dataclass(frozen=True)
class Ventricle:
    """In pixels. Size and shape are drawn for mid-beat, and vary more between hearts than within
    a beat, and the wall's thickness is drawn apart from both: one frame says little of the EF."""

    length: float
    radius: float
    bluntness: float  # the exponent of its superellipse outline
    squeeze: float  # the log of the radius's ratio between diastole and systole
    shortening: float  # the same for the length

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Ventricle":
        failing = rng.random() < 0.22
        ef = np.clip(rng.normal(36, 9) if failing else rng.normal(61, 6.5), 12, 80)
        emptying, lengthwise = -np.log(1 - ef / 100), rng.uniform(0.12, 0.28)
        length = rng.uniform(40, 60)
        shape = (length, length * rng.uniform(0.21, 0.33), rng.uniform(2, 3))
        return cls(*shape, emptying * (1 - lengthwise) / 2, emptying * lengthwise)

    def profile(self, contraction: float, depths: np.ndarray) -> tuple[np.ndarray, float]:
        """The radius at each depth (0 at the apex, 1 at the base) and the length.

        `contraction` is 0 at end-diastole and 1 at end-systole.
        """
        outline = (1 - np.abs(1.4 * depths - 1) ** self.bluntness) ** (1 / self.bluntness)
        swell = 0.5 - contraction
        radii = self.radius * np.exp(swell * self.squeeze) * outline
        return radii, self.length * np.exp(swell * self.shortening)

    def volume(self, contraction: float) -> float:
        """In millilitres, by the method of disks."""
        radii, length = self.profile(contraction, (np.arange(DISKS) + 0.5) / DISKS)
        return float(np.pi * (radii**2).sum() * length / DISKS * CM_PER_PIXEL**3)


def _contraction(phase: float) -> float:
    """Systole takes the first 35% of a beat, and filling the rest."""
    return float(1 - np.cos(np.pi * np.interp(phase % 1, [0, 0.35, 1], [0, 1, 2]))) / 2


def _sector() -> np.ndarray:
    y, x = np.mgrid[:SIDE, :SIDE].astype(np.float32)
    x -= SIDE / 2
    return (np.abs(x) < 0.95 * (y + 2)) & (np.hypot(x, y) < SIDE - 3)


def render(heart: Ventricle, frames: int, fps: int, rng: np.random.Generator) -> np.ndarray:
    """[frames, 112, 112] of uint8, with a random heart rate, pose and image quality."""
    beats_per_frame, first_phase = rng.uniform(55, 110) / 60 / fps, rng.random()
    tilt, centre = rng.uniform(-0.25, 0.25), rng.uniform([50, 54], [62, 64])
    turn = np.array([[np.cos(tilt), np.sin(tilt)], [-np.sin(tilt), np.cos(tilt)]])
    wall, blur = int(rng.integers(8, 15)), rng.uniform(0.6, 1.6)
    tissue, blood, muscle = rng.uniform([50, 5, 110], [90, 30, 180])
    speckle = rng.rayleigh(0.8, (8, SIDE, SIDE)).astype(np.float32)
    depths, video = np.linspace(0, 1, 24) ** 2, np.empty((frames, SIDE, SIDE), np.uint8)
    gain = (_sector() * rng.uniform(0.7, 1.2)).astype(np.float32)
    for number in range(frames):
        radii, length = heart.profile(_contraction(first_phase + number * beats_per_frame), depths)
        along = (depths - 0.5) * length
        outline = np.concatenate([np.c_[radii, along], np.c_[-radii, along][::-1]]) @ turn + centre
        points = [(16 * outline).round().astype(np.int32)]  # in sixteenths of a pixel
        picture = np.full((SIDE, SIDE), tissue, np.uint8)
        cv2.polylines(picture, points, True, (muscle,), wall, cv2.LINE_AA, 4)
        cv2.fillPoly(picture, points, (blood,), cv2.LINE_AA, 4)
        echo = picture * (0.6 * speckle[0] + 0.4 * speckle[rng.integers(1, len(speckle))])
        video[number] = (cv2.GaussianBlur(echo, (0, 0), blur) * gain).clip(0, 255)
    return video


def write_video(path: Path, frames: np.ndarray, fps: float, codec: str = "MJPG") -> None:
    """Write [frames, height, width] greyscale."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, frames.shape[:0:-1])
    if not writer.isOpened():
        raise OSError(f"Could not write {path}.")
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR))
    writer.release()


def write_phantoms(folder: Path, train: int, val: int, test: int, seed: int = 0) -> None:
    """Write `Videos/*.avi`, and last `FileList.csv`."""
    (folder / "Videos").mkdir(parents=True, exist_ok=True)
    splits, rows = ["TRAIN"] * train + ["VAL"] * val + ["TEST"] * test, []
    bar = progress_bar("Making phantoms", len(splits))
    for number, split in enumerate(splits):
        bar.update()
        rng = np.random.default_rng([seed, number])
        heart, name = Ventricle.draw(rng), f"PHANTOM{number:05}"
        fps = int(rng.choice([50, 50, 50, 50, 30, 60]))
        frames = int(rng.uniform(1.1, 2.2) * fps)
        write_video(folder / "Videos" / f"{name}.avi", render(heart, frames, fps, rng), fps)
        edv, esv = heart.volume(0), heart.volume(1)
        rows.append((name, 100 * (1 - esv / edv), esv, edv, SIDE, SIDE, fps, frames, split))
    bar.close()
    header = "FileName,EF,ESV,EDV,FrameHeight,FrameWidth,FPS,NumberOfFrames,Split"
    write_csv(pd.DataFrame(rows, columns=header.split(",")), folder / "FileList.csv")
