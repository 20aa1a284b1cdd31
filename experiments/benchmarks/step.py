#!/usr/bin/env python3
"""Time the product's UCVME step on the paper's recipe, with random weights. Prints one JSON line."""

import argparse
import json
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
import yaml

sys.path.insert(0, str(Path(__file__).parents[2]))  # so that it runs as a plain script

from experiments.benchmarks.workload import Workload
from ucvme import defaults
from ucvme.config import Config
from ucvme.training.machine import choose_device, reusing_memory

RECIPES = Path(__file__).parents[1] / "recipes"


def paper_config(device: torch.device, **changes: object) -> Config:
    video = changes["encoder"] == "r2plus1d_18"
    recipe = yaml.safe_load((RECIPES / f"{'lvef' if video else 'age'}-paper.yaml").read_text())
    settings = recipe | {"likelihood": "gaussian"} | changes
    return defaults.resolve(settings, "video" if video else "image", 1000, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="resnet50", help="resnet18, resnet50, r2plus1d_18")
    for name, default in {"size": 200, "frames": 32, "batch": 32, "steps": 3, "warmup": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pseudo-labels", choices=("sampled", "fast"), default="sampled")
    parser.add_argument("--precision", choices=("auto", "float32", "bf16"), default="auto")
    parser.add_argument("--compile", action="store_true")
    options = vars(parser.parse_args())
    steps, warmup, device = options.pop("steps"), options.pop("warmup"), options.pop("device")
    device = choose_device(device)
    config = paper_config(device, **options)
    workload, seconds = Workload(config, device, config.encoder == "r2plus1d_18"), []
    with reusing_memory():
        for _ in range(warmup + steps):
            workload.draw()
            started = time.perf_counter()
            workload.step()
            seconds.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    median = statistics.median(seconds[warmup:])
    print(json.dumps({"seconds_per_step": round(median, 4), "peak_gib": round(peak / 2**30, 2)}))


if __name__ == "__main__":
    main()
