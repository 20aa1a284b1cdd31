#!/usr/bin/env python3
"""Time the product's step on the paper's recipe, with random weights. Prints one JSON line."""

import argparse
import json
import resource
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))  # so that it runs as a plain script

from experiments.benchmarks.workload import LiteralWorkload, Workload
from experiments.recipes import recipe, resolved
from ucvme.config import Config
from ucvme.devices import choose_device, reusing_memory
from ucvme.training.replay import WARM_UP


def paper_config(**changes: object) -> Config:
    task = "lvef" if changes["encoder"] == "r2plus1d_18" else "age"
    return resolved(task, recipe(task, "paper", "ucvme") | {"likelihood": "gaussian"} | changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--encoder", default="resnet50", help="resnet18, resnet50, r2plus1d_18")
    for name, default in {"size": 200, "frames": 32, "batch": 32, "steps": 3, "warmup": 1}.items():
        add(f"--{name}", type=int, default=default)
    add("--device", default="cpu")
    add("--pseudo-labels", choices=("sampled", "fast"), default="sampled")
    add("--precision", choices=("auto", "float32", "bf16"), default="auto")
    add("--compile", action="store_true")
    add("--literal", action="store_true", help="time the method as written, in stock PyTorch")
    add("--predict", choices=("sampled", "fast"), help="time a prediction in place of a step")
    args = parser.parse_args()
    device = choose_device(args.device)
    names: tuple[str, ...] = ("encoder", "size", "batch", "pseudo_labels", "precision", "compile")
    names += ("frames",) * (args.encoder == "r2plus1d_18")
    changes = {name: getattr(args, name) for name in names}
    config = paper_config(inference=args.predict or "sampled", cuda_graph=True, **changes)
    kind = LiteralWorkload if args.literal else Workload
    workload, seconds = kind(config, device, args.encoder == "r2plus1d_18"), []
    with nullcontext() if args.literal else reusing_memory():
        # A step is replayed only once it has been captured.
        warmup = args.warmup + (WARM_UP + 1) * (device.type == "cuda")
        for _ in range(warmup + args.steps):
            workload.draw()
            started = time.perf_counter()
            workload.predict() if args.predict else workload.step()
            seconds.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    median = statistics.median(seconds[warmup:])
    print(json.dumps({"seconds_per_step": round(median, 4), "peak_gib": round(peak / 2**30, 2)}))


if __name__ == "__main__":
    main()
