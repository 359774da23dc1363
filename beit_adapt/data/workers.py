"""The faults of loader processes: signals, deaths, stalls and a lack of shared memory."""

import atexit
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import get_worker_info
from torch.utils.data._utils import signal_handling

from beit_adapt.errors import UserError
from beit_adapt.processes import kill_family

Item = TypeVar("Item")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
MEMORY_REMEDY = "Use fewer workers, or give the job more memory or a larger /dev/shm."


def ignore_stop_signals(worker: int) -> None:
    """Schedulers signal every process. The trainer needs its loaders to finish the step, and then ends them."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def in_shared_memory(make: Callable[[], Item]) -> Item:
    """A loader's queue would move the item there too, but drop it on a failure and leave its reader waiting."""
    try:
        item = make()
        for leaf in tree_leaves(item) if get_worker_info() else ():
            if isinstance(leaf, Tensor):
                leaf.share_memory_()
        return item
    except RuntimeError as error:
        if "/torch_" not in str(error):  # as the files in /dev/shm are named
            raise
        raise UserError(f"A loader got no shared memory ({error}). {MEMORY_REMEDY}") from None


@contextmanager
def tended(items: Any) -> Iterator[None]:
    """Around the use of a DataLoader's iterator that has workers. None of them outlives it."""

    def shut_down() -> None:
        try:
            items._shutdown_workers()
        finally:  # torch's last word is TERM, which a loader that is stuck in a download ignores
            for worker in items._workers:
                if worker.is_alive():
                    kill_family(worker.pid)

    # A death then shows at the next batch. torch would raise it anywhere, even in the middle of an update.
    signal_handling._remove_worker_pids(id(items))
    items._worker_pids_set = False
    # An exception in the consumer can leave this open. Python would then wait for the loaders for ever as it exits.
    atexit.register(shut_down)
    try:
        yield
    except RuntimeError:
        if ended := [worker.exitcode for worker in items._workers if worker.exitcode]:
            raise UserError(f"A loader process died with status {ended[0]}. {MEMORY_REMEDY}") from None
        raise
    finally:
        atexit.unregister(shut_down)
        shut_down()
