"""One optimiser step, for any method."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ucvme import parallel
from ucvme.devices import autocast
from ucvme.methods.base import Batch, Method, Terms
from ucvme.models.encoder import Encoder, run_stage
from ucvme.training.options import Schedule
from ucvme.training.replay import Replayed, Tensors

WARMUP = 0.1
COMPILED_FORMS = 128  # each stage has its own, with and without gradients
Assemble = Callable[[Tensors], tuple[Batch, Batch | None]]


def lr_factor(config: Schedule, step: int) -> float:
    if config.lr_drops is not None:
        return 0.1 ** sum(step >= round(share * config.steps) for share in config.lr_drops)
    warmup = min(1.0, (step + 1) / (WARMUP * config.steps))
    return warmup * (1 + math.cos(math.pi * step / config.steps)) / 2


def unlabeled_weight(config: Schedule, step: int) -> float:
    ramp_steps = config.ramp * config.steps
    return config.unlabeled_weight * (min(1.0, step / ramp_steps) ** 2 if ramp_steps else 1.0)


def _encoders(method: Method) -> list[Encoder]:
    return [module for module in method.modules() if isinstance(module, Encoder)]


def make_optimizer(method: Method, config: Schedule, device: torch.device) -> torch.optim.Optimizer:
    rates = {
        parameter: config.lr * config.layer_decay**distance
        for encoder in _encoders(method)
        for distance, stage in enumerate(reversed(list(encoder.stages)))
        for parameter in stage.parameters()
    }
    by_rate: dict[float, list[Tensor]] = {}
    for parameter in method.parameters():
        if parameter.requires_grad:
            by_rate.setdefault(rates.get(parameter, config.head_lr), []).append(parameter)
    # A rate is a tensor, so that a replayed step sees it change.
    groups = [
        {"params": members, "peak_lr": rate, "lr": torch.zeros((), device=device)}
        for rate, members in by_rate.items()
    ]
    options: dict[str, Any] = {"weight_decay": config.weight_decay, "fused": True}
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, **options)
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, capturable=_replays(method, device), **options)


def _replays(method: Method, device: torch.device) -> bool:
    config = method.config
    wanted = device.type == "cuda" and config.cuda_graph and not config.checkpoint_activations
    return wanted and method.capturable and method.has_known_stages and parallel.world_size() == 1


class Stepper:
    """Nothing here reads a tensor's value, so a GPU never waits for the host within a step.

    `assemble` turns a step's raw inputs into its labelled and unlabelled batches.
    """

    def __init__(self, method: Method, device: torch.device, assemble: Assemble) -> None:
        self.method, self.config, self.device = method, method.config, device
        self.assemble = assemble
        self.optimizer = make_optimizer(method, self.config, device)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.unlabeled_weight = torch.zeros((), device=device)
        self.replayed = Replayed(self.update) if _replays(method, device) else None
        if self.config.compile:
            torch._dynamo.config.recompile_limit = COMPILED_FORMS
            for encoder in _encoders(method):
                encoder.train_stage = torch.compile(run_stage, dynamic=False)
        self.module: nn.Module = method
        self.accumulating: Any = nullcontext
        if parallel.world_size() > 1:
            self.module = DistributedDataParallel(method, find_unused_parameters=True)
            self.accumulating = self.module.no_sync

    def _backward(self, weight: Tensor | float, *batches: Batch) -> Terms:
        with autocast(self.device, self.config.precision):
            terms = self.module(*batches)
        (weight * torch.stack(list(terms.values())).sum()).backward()
        return {name: term.detach() for name, term in terms.items()}

    def gradients(self, labeled: Batch, unlabeled: Batch | None) -> Terms:
        """Fill in the gradients and return the unweighted terms."""
        self.optimizer.zero_grad()
        with autocast(self.device, self.config.precision):
            labeled = self.method.through_trunk(labeled)
            unlabeled = unlabeled and self.method.through_trunk(unlabeled)
        terms = {}
        if unlabeled is not None:
            # Its graph is freed before the labelled one is built, which halves the peak memory.
            with self.accumulating():
                terms = self._backward(self.unlabeled_weight, labeled, unlabeled)
        return self._backward(1.0, labeled) | terms

    def update(self, inputs: Tensors) -> Terms:
        """From raw inputs to new weights: the part of a step that a CUDA graph replays."""
        terms = self.gradients(*self.assemble(inputs))
        if self.config.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.config.clip_norm, foreach=True)
        self.optimizer.step()
        return terms

    def __call__(self, step: int, inputs: Tensors) -> Terms:
        self.unlabeled_weight.fill_(unlabeled_weight(self.config, step))
        for group in self.optimizer.param_groups:
            group["lr"].fill_(group["peak_lr"] * lr_factor(self.config, step))
        variant = self.method.before_step(step)
        terms = self.replayed(inputs, variant) if self.replayed else self.update(inputs)
        with torch.no_grad():
            self.method.after_step(step + 1)
        return terms
