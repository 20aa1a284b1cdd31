"""Tensors on disk, in safetensors: no file of a run is ever unpickled."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ucvme.errors import UserError, first_line
from ucvme.files import atomic

Weights = dict[str, Tensor]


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


def under(tensors: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
