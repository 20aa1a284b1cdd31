"""Inputs kept on the card, so that a step copies only their positions."""

import math

import numpy as np
import torch

from ucvme.datasets.source import Matrix, Source

MOST_BYTES = 4 * 2**30  # they pass through the host's memory in one piece


def kept_on(device: torch.device, source: Source) -> Source:
    """A source that reads from the card, if it fits. A video gives another clip at each reading."""
    if device.type != "cuda" or source.spec.kind == "video":
        return source
    size = len(source.digests) * math.prod(source.spec.shape) * source.read(np.arange(1)).itemsize
    fits = size < min(MOST_BYTES, torch.cuda.mem_get_info(device)[0] // 4)
    if not fits:
        return source
    resident = Matrix(source.spec, source.read(np.arange(len(source.digests))).to(device))
    resident.digests = source.digests
    return resident
