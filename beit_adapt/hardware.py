"""Choosing the device, the precision and the number of loader processes."""

import ctypes
import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

from beit_adapt.checks import Precision
from beit_adapt.errors import UserError
from beit_adapt.packing import PackedWeights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
OLDER_INSTALL = (
    "pip install --force-reinstall 'torch<2.15' 'torchvision<0.30' --index-url https://download.pytorch.org/whl/cu126"
)


def require_kernels(card: str, capability: tuple[int, int], built_for: list[str]) -> None:
    """`sm_80` binaries run on 8.0 to 8.9; `compute_80` code is compiled for any card from 8.0 on."""
    for target in built_for:
        kind, _, number = target.partition("_")
        version = divmod(int(number.rstrip("af")), 10)
        if version <= capability and (kind == "compute" or version[0] == capability[0]):
            return
    remedy = f"Install a build that has them:\n  {OLDER_INSTALL}" if capability < (7, 5) else "Install a newer build."
    raise UserError(f"torch {torch.__version__} has no kernels for the {card} (only {', '.join(built_for)}). {remedy}")


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again takes up to a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def pick_device() -> torch.device:
    if not torch.cuda.is_available():
        if cards := torch.cuda.device_count():  # which asks the driver, not CUDA
            raise UserError(
                f"This node has {cards} GPU(s), but torch {torch.__version__} cannot use them. The usual cause is a "
                f"driver that is too old for its CUDA. Update it, or install another build:\n  {OLDER_INSTALL}\n"
                "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
            )
        _keep_freed_memory()
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    if device.index >= torch.cuda.device_count():
        raise UserError(f"Local rank {device.index} has no GPU: this node shows {torch.cuda.device_count()}.")
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    require_kernels(name, capability, torch.cuda.get_arch_list())
    torch.cuda.set_device(device)
    return device


def pick_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Without these instructions bf16 is emulated, and slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    full = dtype == torch.float32
    return torch.autocast(device.type, None if full else dtype, enabled=not full)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pick_workers(workers: int | None, device: torch.device) -> int:
    """On a CPU the network keeps the cores busy, so only a larger machine gains from loader processes."""
    if workers is not None:
        return workers
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    return min(8, max(1, cores - 1) if device.type == "cuda" else cores // 4)


def peak_memory(device: torch.device) -> int:
    """In bytes. On Linux, `getrusage` would count the peak of the process that started this one."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux" and (own := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())):
        return 1024 * int(own[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def when_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"The GPU ran out of memory. {remedy}") from None


@contextmanager
def fixed_weights(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Autocast without gradients, for weights that do not change within the block."""
    packs = device.type == "cpu" and dtype == pick_dtype("auto", device) == torch.bfloat16
    with torch.no_grad(), autocast(device, dtype), PackedWeights() if packs else nullcontext():
        yield


@contextmanager
def inferring(model: nn.Module, precision: Precision, batch_flag: str = "--batch_size") -> Iterator[None]:
    """Move the model to the best device, and run without gradients at the chosen precision."""
    device = pick_device()
    model.to(device)
    remedy = f"Lower {batch_flag}, or for a segmenter --size."
    with when_out_of_memory(remedy), fixed_weights(device, pick_dtype(precision, device)):
        yield
