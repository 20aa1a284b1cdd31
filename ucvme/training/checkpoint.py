"""Saving and restoring training, in safetensors: no file of a run is ever unpickled."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ucvme import parallel
from ucvme.errors import UserError, first_line
from ucvme.files import atomic

Weights = dict[str, Tensor]


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_score: float | None = None
    labels_alone: bool = False  # the unlabelled rows were found to have nothing to teach
    history: list[dict[str, float]] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=dict)  # of each term, since the last entry


def _first_names(module: nn.Module) -> dict[str, str]:
    """A tensor that several networks share has several names, and is saved under the first."""
    seen: dict[int, str] = {}
    state = module.state_dict(keep_vars=True)
    return {name: seen.setdefault(id(x), name) for name, x in state.items()}


def snapshot(module: nn.Module) -> Weights:
    layout, state = torch.contiguous_format, module.state_dict()
    names = dict.fromkeys(_first_names(module).values())
    return {name: state[name].to("cpu", copy=True, memory_format=layout) for name in names}


def load_snapshot(module: nn.Module, weights: Weights) -> None:
    names = _first_names(module).items()
    module.load_state_dict({n: weights[first] for n, first in names if first in weights} | weights)


def save_tensors(path: Path, tensors: Weights, note: str = "") -> None:
    try:
        with atomic(path) as scratch:
            save_file(
                {k: x.cpu().contiguous() for k, x in tensors.items()}, scratch, {"note": note}
            )
    except SafetensorError as error:
        raise OSError(f"Could not write {path}: {first_line(error)}") from None


def load_tensors(path: Path, remedy: str) -> tuple[Weights, str]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()["note"]  # noqa: SIM118
    except (OSError, SafetensorError, TypeError, KeyError):
        raise UserError(f"{path} is missing, cut off or damaged. {remedy}") from None


def _part(tensors: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


class Checkpoints:
    """The latest state in one file, and the best weights so far in another."""

    def __init__(self, folder: Path) -> None:
        self.latest, self.best = folder / "checkpoint.safetensors", folder / "best.safetensors"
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
        load_snapshot(method, _part(tensors, "method/"))
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for number, parameter in enumerate(parameters):
            for name, saved in _part(tensors, f"optimizer/{number}/").items():
                # A fused optimiser walks raw memory, so its state needs the parameter's layout.
                like = saved.to(parameter.device) if name == "step" else parameter
                optimizer.state[parameter][name] = torch.empty_like(like).copy_(saved)
        progress = Progress(**json.loads(note))
        return progress, load_tensors(self.best, remedy)[0] if progress.best_step else None

    def discard(self) -> None:
        self.latest.unlink(missing_ok=True)
        self.best.unlink(missing_ok=True)
