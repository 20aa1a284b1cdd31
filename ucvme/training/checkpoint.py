"""Saving and restoring the training loop's state."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import nn

from ucvme import parallel
from ucvme.weights import Weights, load_snapshot, load_tensors, save_tensors, snapshot, under


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_score: float | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=dict)  # of each term, since the last entry


class Checkpoints:
    """The latest state in one file, and the best weights so far in another."""

    def __init__(self, latest: Path, best: Path) -> None:
        self.latest, self.best = latest, best
        self.best_saved: Weights | None = None

    def save(
        self,
        method: nn.Module,
        optimizer: torch.optim.Optimizer,
        progress: Progress,
        best: Weights | None,
    ) -> None:
        if parallel.rank() > 0:
            return
        if best is not None and best is not self.best_saved:
            save_tensors(self.best, best)
            self.best_saved = best
        tensors = {f"method/{name}": x for name, x in snapshot(method).items()}
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{number}/{name}": x for name, x in state.items()}
        save_tensors(self.latest, tensors, json.dumps(asdict(progress)))

    def restore(
        self, method: nn.Module, optimizer: torch.optim.Optimizer
    ) -> tuple[Progress, Weights | None]:
        if not self.latest.exists():
            return Progress(), None
        remedy = f"Restore it from a copy, or delete {self.latest} to train from the start."
        tensors, note = load_tensors(self.latest, remedy)
        load_snapshot(method, under(tensors, "method/"))
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for number, parameter in enumerate(parameters):
            for name, saved in under(tensors, f"optimizer/{number}/").items():
                # A fused optimiser walks raw memory, so its state needs the parameter's layout.
                like = saved.to(parameter.device) if name == "step" else parameter
                optimizer.state[parameter][name] = torch.empty_like(like).copy_(saved)
        progress = Progress(**{k: v for k, v in json.loads(note).items() if k in vars(Progress())})
        return progress, load_tensors(self.best, remedy)[0] if progress.best_step else None
