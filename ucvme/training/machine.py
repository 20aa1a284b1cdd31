"""Devices, precision, memory, signals and process groups."""

import ctypes
import os
import platform
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from ucvme.config import Precision
from ucvme.datasets.batches import in_fast_layout
from ucvme.errors import UserError
from ucvme.models.adapters import Adapted

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (number or "0").isdigit():
        raise UserError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"Device {name} is absent: torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def describe(device: torch.device) -> str:
    """The hardware, for a record of results."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return (
        f"{name}, {torch.get_num_threads()} thread(s), {'with' if has_bf16(device) else 'no'} bf16"
    )


def precision_used(device: torch.device, precision: Precision) -> Precision:
    if precision == "auto":
        return "bf16" if has_bf16(device) else "float32"
    return precision


def _uses_bf16(device: torch.device, precision: Precision) -> bool:
    return precision_used(device, precision) == "bf16"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    # In older torch, weights first cast for the pseudo-labels are cached with no gradient.
    cache = not torch.is_grad_enabled()
    return torch.autocast(device.type, torch.bfloat16, _uses_bf16(device, precision), cache)


@contextmanager
def fixed_layers_cast(
    module: nn.Module, device: torch.device, precision: Precision
) -> Iterator[None]:
    """Round the layers under adapters once, where autocast would round them in every pass."""
    layers = nn.ModuleList(m.fixed for m in module.modules() if isinstance(m, Adapted))
    if _uses_bf16(device, precision):
        layers.bfloat16()
    try:
        yield
    finally:
        layers.float()


def place[M: nn.Module](module: M, device: torch.device) -> M:
    """Move a module to the device, with its convolutions channels-last."""
    for layer in module.to(device).modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.weight.data = in_fast_layout(layer.weight.data)
    return module


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory for the next tensor. By default glibc returns each large block to the
    kernel, and faulting it back in costs a large part of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # the values that glibc's own tuning settles on
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list, so that the loop can save before it stops."""
    received: list[int] = []

    def note(kind: int, _: object) -> None:
        if kind == signal.SIGINT and kind in received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        received.append(kind)

    is_main = threading.current_thread() is threading.main_thread()
    wanted = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {kind: signal.signal(kind, note) for kind in wanted}
    try:
        yield received
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, when started by `torchrun`."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or dist.is_initialized():
        yield
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
