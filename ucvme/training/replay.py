"""Replaying a step as a CUDA graph, so that the card sets the pace and not the host."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
WARM_UP = 2  # real steps, which create the optimiser's state and the libraries' workspaces


class Replayed:
    """Calls `step` eagerly at first, then captures it once for each variant and shape of input."""

    def __init__(self, step: Callable[[Tensors], Tensors]) -> None:
        self.step, self.stream = step, torch.cuda.Stream()
        self.calls: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensors, Tensors]] = {}

    def _eagerly(self, inputs: Tensors) -> Tensors:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.step(inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def __call__(self, inputs: Tensors, variant: Hashable) -> Tensors:
        key = (variant, *((name, x.shape, x.dtype) for name, x in inputs.items()))
        self.calls[key] += 1
        if self.calls[key] <= WARM_UP:
            return self._eagerly(inputs)
        if key not in self.graphs:
            graph, fixed = torch.cuda.CUDAGraph(), {name: x.clone() for name, x in inputs.items()}
            with torch.cuda.graph(graph, stream=self.stream):
                self.graphs[key] = graph, fixed, self.step(fixed)
        graph, fixed, outputs = self.graphs[key]
        for name, x in inputs.items():
            fixed[name].copy_(x)
        graph.replay()
        return {name: x.clone() for name, x in outputs.items()}
