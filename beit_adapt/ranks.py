"""The processes of one job. Every function also works in a lone process that joined no group."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from beit_adapt.errors import UserError

Value = TypeVar("Value")

# Ranks wait this long for each other, which covers one rank indexing a large data set.
TIMEOUT = timedelta(minutes=60)


def join(device: torch.device) -> None:
    """Join the group that `deepspeed` or `torchrun` set up, or make a group of one."""
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend, timeout=TIMEOUT)
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        raise UserError("srun started several tasks with no launcher. Start one torchrun a node; see docs/clusters.md.")
    else:
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed reads it
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if count() == 1:  # or NCCL warns. One of several ranks may be leaving on an error, and would wait for the others
        atexit.register(dist.destroy_process_group)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@cache
def _host_group() -> Any:
    """Flags and objects travel between CPUs, so that sharing them never waits for a GPU."""
    try:
        group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    except RuntimeError as error:
        raise UserError(
            f"The nodes cannot reach each other by their host names ({str(error).splitlines()[0]}). Set "
            "GLOO_SOCKET_IFNAME to the network interface that joins them; with a hostfile, set it in .deepspeed_env."
        ) from None
    atexit.register(_leave_host_group)
    return group


def _leave_host_group() -> None:
    """Ends its threads. One that still holds the last message when Python shuts down aborts the process."""
    dist.destroy_process_group(_host_group())
    _host_group.cache_clear()


def share_of(items: Sequence[Value]) -> Sequence[Value]:
    """This rank's items. Each item goes to exactly one rank, without padding."""
    return items[rank() :: count()]


def total(tensor: Tensor, just_met: bool = False) -> Tensor:
    """Sum over ranks, in place. The hosts meet first: they notice a lost rank at once, where NCCL may time out."""
    if count() > 1:
        if not just_met:
            on_any([False])
        dist.all_reduce(tensor)
    return tensor


def on_any(flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether any rank has set it."""
    shared = torch.tensor(flags, dtype=torch.int32)
    if count() > 1:
        dist.all_reduce(shared, group=_host_group())
    return shared.bool().tolist()


def gathered(value: Value) -> list[Value]:
    """Every rank's value, in rank order."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_host_group())
    return values


def gathered_on_first(value: Value) -> list[Value]:
    """For large values. The other ranks get back only their own."""
    values = [value] * (count() if rank() == 0 else 1)
    if count() > 1:
        dist.gather_object(value, values if rank() == 0 else None, dst=0, group=_host_group())
    return values


def from_first(work: Callable[[], Value]) -> Value:
    """Run `work` on the first rank alone. Every rank gets its result, or its user error."""
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
    outcome = gathered(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
