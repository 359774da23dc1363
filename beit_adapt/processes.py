"""Whether another process has ended, and ending one that will not."""

from contextlib import suppress

import psutil


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_family(pid: int) -> None:
    """With all that it started, which would otherwise hold on to its pipes."""
    with suppress(psutil.NoSuchProcess):
        head = psutil.Process(pid)
        for process in [*head.children(recursive=True), head]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
