"""Ending a process that will not end by itself."""

from contextlib import suppress

import psutil


def kill_family(pid: int) -> None:
    """With all that it started, which would otherwise hold on to its pipes."""
    with suppress(psutil.NoSuchProcess):
        head = psutil.Process(pid)
        for process in [*head.children(recursive=True), head]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
