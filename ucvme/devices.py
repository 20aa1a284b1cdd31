"""Devices, precision and memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ucvme.errors import UserError
from ucvme.setting import Precision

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


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    # In older torch, weights first cast for the pseudo-labels are cached with no gradient.
    cache = not torch.is_grad_enabled()
    return torch.autocast(
        device.type, torch.bfloat16, precision_used(device, precision) == "bf16", cache
    )


def in_fast_layout(x: Any) -> Any:
    """Channels-last, for a tensor of images or clips; convolutions run faster on it."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return (
        x if layout is None or torch.compiler.is_exporting() else x.contiguous(memory_format=layout)
    )


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy does not make the host wait."""
    return x.pin_memory().to(device, non_blocking=True) if x.device != device else x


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
