"""Moving averages that serve as targets: of a network's weights, and of its predictions."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from ucvme import parallel
from ucvme.methods.base import Task
from ucvme.models.networks import Regressor
from ucvme.utils import update_ema_teacher_


class Teacher(nn.Module):
    def __init__(self, student: Regressor, momentum: float) -> None:
        super().__init__()
        self.network = deepcopy(student).requires_grad_(False)
        self.momentum = momentum

    def follow(self, student: Regressor, step: int) -> None:
        # A plain mean of the steps so far, at first, so that the untrained start is forgotten.
        update_ema_teacher_(self.network, student, momentum=min(self.momentum, 1 - 1 / step))

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)


class RunningAverage(nn.Module):
    """A moving average of each row's predictions, the same in every process."""

    average: Tensor
    visits: Tensor

    def __init__(self, task: Task, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("average", torch.zeros(task.rows, task.targets))
        self.register_buffer("visits", torch.zeros(task.rows, 1))

    def read(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' averages, and which rows have one."""
        # Corrected by each row's own count: an epoch sees only part of the unlabelled pool.
        visits = self.visits[index]
        return self.average[index] / (1 - self.momentum ** visits.clamp_min(1)), visits[:, 0] > 0

    def update(self, index: Tensor, predictions: Tensor) -> None:
        for rows, values in parallel.gather((index, predictions.detach())):
            rows, values = rows.to(index.device), values.to(index.device)
            self.average[rows] = values.lerp(self.average[rows], self.momentum)
            self.visits[rows] += 1
