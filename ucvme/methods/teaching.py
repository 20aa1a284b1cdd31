"""The pseudo-labels of a network that has a teacher."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ucvme.config import Config
from ucvme.methods.base import Batch, Method
from ucvme.models.encoder import statistics_held


def taught_views(config: Config) -> tuple[str, ...]:
    return ("strong",) if config.teacher_share == 1 else ("weak", "strong")


@contextmanager
def taught(
    batch: Batch, student: Method, own_mean: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """A mean and a log-variance to learn within the block. A student that only copies its teacher
    cannot pass it, so the mean may follow the student's own, with the teacher as its anchor."""
    assert batch.taught is not None
    mean, log_var = batch.taught
    if "weak" not in batch.views:
        yield mean, log_var
        return
    with statistics_held(student):
        with torch.no_grad():
            own = own_mean(batch.views["weak"]).float()
        yield own.lerp(mean, student.config.teacher_share), log_var
