"""Inputs kept on the card, so that a step copies only their positions."""

import math

import numpy as np
import torch
from torch import Tensor

from ucvme.datasets.source import Source
from ucvme.devices import to_device

MOST_BYTES = 4 * 2**30  # they pass through the host's memory in one piece


class Resident(Source):
    """All rows of another source, on the card."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.spec, self.digests = source.spec, source.digests
        self.inputs = source.read(np.arange(len(self.digests))).to(device)

    def read(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return self.inputs[to_device(torch.tensor(rows), self.inputs.device)]


def kept_on(device: torch.device, source: Source) -> Source:
    """A source that reads from the card, if it fits. A video gives another clip at each reading."""
    if device.type != "cuda" or source.spec.kind == "video":
        return source
    size = len(source.digests) * math.prod(source.spec.shape) * source.read(np.arange(1)).itemsize
    fits = size < min(MOST_BYTES, torch.cuda.mem_get_info(device)[0] // 4)
    return Resident(source, device) if fits else source
