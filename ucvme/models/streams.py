"""Running independent networks at the same time. One small batch does not fill a large GPU."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ucvme import parallel


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(
    device: torch.device, function: Callable[..., Tensor], *arguments: Iterable[Any]
) -> list[Tensor]:
    """As `map`. On CUDA each call has its own stream, on which its backward pass also runs."""
    if device.type != "cuda" or parallel.world_size() > 1:  # DDP gathers gradients on one stream
        return list(map(function, *arguments))
    main, results = torch.cuda.current_stream(device), []
    for number, own in enumerate(zip(*arguments, strict=True)):
        _stream(device, number).wait_stream(main)
        with torch.cuda.stream(_stream(device, number)):
            results.append(function(*own))
    for number in range(len(results)):
        main.wait_stream(_stream(device, number))
    return results
