"""The step and the prediction against their literal forms, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import timeit
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from experiments.benchmarks.step import paper_config
from ucvme.devices import choose_device, has_bf16
from ucvme.models.build import Backbone

Rows = Iterator[dict[str, Any]]
STEP = [str(Path(__file__).with_name("step.py"))]
# A child starts with its parent's peak memory on record, so a small process stands between.
LAUNCHER = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""
WORK = {
    "cpu": [("resnet50", 200, 32), ("r2plus1d_18", 112, 2), ("resnet18", 64, 32)],
    "cuda": [("resnet50", 200, 32), ("r2plus1d_18", 112, 10)],
}


def run_python(
    *arguments: object, status: int = 0, variables: dict[str, str] | None = None
) -> tuple[str, float]:
    """What it printed, and its peak memory in GiB."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (variables or {})
    )
    if result.returncode != status:
        raise RuntimeError(result.stderr)
    printed, _, kibibytes = result.stdout.rstrip().rpartition("\n")
    return printed, int(kibibytes) / 2**20


def _alternating(commands: dict[Any, list[str]], rounds: int) -> dict[Any, dict[str, float]]:
    results: dict[Any, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            results[name].append(json.loads(run_python(*command)[0]))
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in results.items()
    }


def _matmul_rate(device: torch.device, precision: str) -> float:
    """The better of BLAS and a 1 × 1 convolution, which is the same product by another library."""
    side = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    image, kernel = matrix.view(1, side, 1, side).permute(0, 3, 1, 2), matrix[..., None, None]
    products = (
        lambda: (matrix @ matrix)[0, 0].item(),
        lambda: F.conv2d(image, kernel).max().item(),
    )
    return 2 * side**3 / min(min(timeit.repeat(product, number=1)) for product in products)


@torch.no_grad()
def _step_flops(encoder: str, size: int, batch: int) -> dict[str, float]:
    """A pass with gradients counts as three without."""
    config = paper_config(encoder=encoder, size=size)
    shape = (3, *[config.frames] * (encoder == "r2plus1d_18"), size, size)
    network = Backbone(config, shape, load_pretrained=False).encoder().eval()
    with FlopCounterMode(display=False) as counter:
        h = network.prefix(torch.zeros(1, *shape))
        prefix = counter.get_total_flops()
        network.suffix(h)
        whole = counter.get_total_flops()
    passes = {"sampled": config.draws, "fast": 1}
    return {mode: 2 * batch * (6 * whole + n * (whole - prefix)) for mode, n in passes.items()}


def _variants(device: torch.device) -> list[tuple[str, str]]:
    precisions = ["float32"] * (device.type == "cpu") + ["bf16"] * has_bf16(device)
    return [(precision, mode) for precision in precisions for mode in ("sampled", "fast")]


def training_step(args: Namespace) -> Rows:
    device = choose_device(args.device)
    for encoder, size, batch in WORK[device.type]:
        steps = args.steps or (1 if device.type == "cpu" and size > 64 else 7)
        work = [f"--encoder={encoder}", f"--size={size}", f"--batch={batch}", f"--steps={steps}"]
        work.append(f"--device={args.device}")
        commands: dict[Any, list[str]] = {
            "literal": [*(args.baseline or [*STEP, "--literal"]), *work]
        }
        for precision, mode in _variants(device):
            commands[precision, mode] = [
                *STEP,
                *work,
                f"--precision={precision}",
                f"--pseudo-labels={mode}",
            ]
        times, flops = _alternating(commands, args.rounds), _step_flops(encoder, size, batch)
        literal = times.pop("literal")
        for (precision, mode), ours in times.items():
            seconds = ours["seconds_per_step"]
            yield {
                "Work": f"{encoder}, {size} px, {batch} + {batch}",
                "Precision": precision,
                "Mode": mode,
                "Literal, s": literal["seconds_per_step"],
                "Ours, s": seconds,
                "Speed-up": literal["seconds_per_step"] / seconds,
                "Memory ratio": ours["peak_gib"] / literal["peak_gib"],
                "Floor / time": flops[mode] / _matmul_rate(device, precision) / seconds,
            }


def prediction(args: Namespace) -> Rows:
    work = [*STEP, f"--steps={args.steps or 1}", f"--device={args.device}"]
    commands: dict[Any, list[str]] = {"literal": [*work, "--literal", "--predict=sampled"]}
    for precision, mode in _variants(choose_device(args.device)):
        commands[precision, mode] = [*work, f"--precision={precision}", f"--predict={mode}"]
    times = {k: v["seconds_per_step"] for k, v in _alternating(commands, args.rounds).items()}
    literal = times.pop("literal")
    for (precision, mode), seconds in times.items():
        row = {"Work": "resnet50, 200 px, 32 images", "Precision": precision, "Mode": mode}
        yield row | {"Literal, s": literal, "Ours, s": seconds, "Speed-up": literal / seconds}
