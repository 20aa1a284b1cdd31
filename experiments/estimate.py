"""How long a grid will take here, from a small timed step on random inputs."""

import time
from dataclasses import replace

from experiments.benchmarks.workload import Workload
from experiments.cells import Cell
from ucvme.devices import choose_device

# Validation and test sizes, and what scoring one sample costs beside training on one pair.
HELD_OUT = {"age": (2629, 3287), "lvef": (1288, 1277), "camus": (100, 200)}
SCORING_SHARE = 0.2


def _seconds_per_sample(cell: Cell) -> float:
    config, device = cell.config, choose_device(cell.device)
    # A whole step of a paper's recipe takes minutes on a CPU, where time is linear in the batch.
    if device.type == "cpu" and config.size > 64:
        config = replace(config, batch=2, unlabeled_batch=2)
    workload = Workload(config, device, video=cell.task != "age")
    workload.step()
    started = time.perf_counter()
    workload.step()
    return (time.perf_counter() - started) / config.batch


def estimate_seconds(cells: list[Cell]) -> float:
    """Rough: the first cell's cost per sample is taken for every cell."""
    samples = 0.0
    for cell in cells:
        config, (val, test) = cell.config, HELD_OUT[cell.task]
        picking = min(val, config.selection_rows) if config.calibration_share else val
        scored = config.validations * picking + val + test * cell.score_test
        samples += config.steps * config.batch + SCORING_SHARE * scored
    return samples * _seconds_per_sample(cells[0])
