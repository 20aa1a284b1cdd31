"""Spreading a grid over Slurm, or over this machine's GPUs, with submitit."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit
import torch
import yaml

from experiments.cells import Cell, Outcome, attempt
from ucvme.errors import UserError, first_line

SLURM = {"name": "ucvme", "timeout_min": 240, "gpus_per_node": 1, "cpus_per_task": 4, "mem_gb": 32}
SLURM_JOBS, REQUEUES, LOCAL_MINUTES = 16, 20, 30 * 24 * 60


class Share(submitit.helpers.Checkpointable):
    """One job. At its time limit it is queued again, and its runs resume from their folders."""

    def __call__(self, cells: list[Cell], threads: int | None) -> list[Outcome]:
        torch.set_num_threads(threads or torch.get_num_threads())
        return [attempt(cell) for cell in cells]


def _local_shares(cells: list[Cell], jobs: int) -> list[list[Cell]]:
    """The local executor starts every job at once, so each job is a queue with its own GPU."""
    if (gpus := torch.cuda.device_count()) and cells[0].device in ("auto", "cuda"):
        cells = [replace(cell, device=f"cuda:{n % jobs % gpus}") for n, cell in enumerate(cells)]
    return [cells[start::jobs] for start in range(min(jobs, len(cells)))]


def _executor(cluster: str, logs: Path, jobs: int | None, options: dict[str, Any]) -> Any:
    if cluster == "slurm":
        slurm = submitit.AutoExecutor(logs, "slurm", slurm_max_num_timeout=REQUEUES)
        slurm.update_parameters(**SLURM | {"slurm_array_parallelism": jobs or SLURM_JOBS} | options)
        return slurm
    # Each job sees the GPUs that this process sees; left alone, submitit would hide them all.
    gpus, local = torch.cuda.device_count(), submitit.LocalExecutor(logs)
    visible = [int(n) for n in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[:gpus] if n]
    parameters = {
        "timeout_min": LOCAL_MINUTES,
        "gpus_per_node": gpus,
        "visible_gpus": visible or (),
    }
    local.update_parameters(**parameters | options)
    return local


def on_cluster(
    cells: list[Cell], cluster: str, jobs: int | None, options: list[str]
) -> Iterator[tuple[Cell, Outcome]]:
    """`options` are submitit's parameters, each as KEY=VALUE."""
    shares, threads, logs = [[cell] for cell in cells], None, cells[0].runs / "submitit"
    if cluster == "local":
        shares = _local_shares(cells, jobs or torch.cuda.device_count() or 1)
        threads = max(torch.get_num_threads() // len(shares), 1)
    parsed = {key: yaml.safe_load(text) for key, _, text in (o.partition("=") for o in options)}
    try:
        executor = _executor(cluster, logs, jobs, parsed)
        submitted = executor.map_array(Share(), shares, [threads] * len(shares))
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UserError(f"Could not submit the grid: {first_line(error)}") from None
    print(f"Submitted {len(submitted)} jobs. Their logs are in {logs}.", flush=True)
    for job in submitit.helpers.as_completed(submitted, poll_frequency=1):
        share, failure = shares[submitted.index(job)], job.exception()
        outcomes = [str(failure)] * len(share) if failure else job.result()
        yield from zip(share, outcomes, strict=True)
