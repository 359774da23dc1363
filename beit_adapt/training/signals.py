"""Turns a stop signal, or the death of the launcher, into a flag that the loop reads between steps."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from beit_adapt import ranks
from beit_adapt.data.loader import Batch
from beit_adapt.data.workers import STOP_SIGNALS
from beit_adapt.errors import Stopped
from beit_adapt.processes import has_ended

LAUNCHERS = ("deepspeed", "deepspeed.launcher.launch", "ds", "torchrun", "torch.distributed.run")
DURING_EVALUATION = "Stopped during evaluation. The same command continues the run."
STALL_SECONDS = 5  # launchers leave 30 for the step and the save


def _launchers() -> list[psutil.Process]:
    """TERM to the top `deepspeed` process reaches no rank, so ranks have to notice that it is gone."""
    if "WORLD_SIZE" not in os.environ:
        return []
    parents = (parent.as_dict(["pid", "cmdline"]) for parent in psutil.Process().parents()[:2])
    return [
        psutil.Process(parent["pid"])
        for parent in parents
        if any(word.rpartition("/")[2] in LAUNCHERS for word in (parent["cmdline"] or [])[:4])
    ]


class StopRequest:
    def __enter__(self) -> "StopRequest":
        self.signalled = self.at_once = False
        self.launchers = _launchers()
        self.previous: dict[int, Any] = {}
        return self

    def listen(self) -> None:
        """Until now there was nothing to save, and signals ended the process at once."""
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in STOP_SIGNALS if number != signal.SIGHUP or not under_nohup]
        self.previous = {number: signal.signal(number, self._note) for number in numbers}
        self.previous[signal.SIGALRM] = signal.signal(signal.SIGALRM, self._end_wait)

    def _note(self, number: int, frame: object) -> None:
        self.signalled = True
        if self.at_once:
            raise Stopped(DURING_EVALUATION)

    def _end_wait(self, number: int, frame: object) -> None:
        if self:
            raise Stopped("Stopped while waiting for data.")

    def watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A stop does not wait for a batch that has stalled. The alarm repeats, since cleaning up may stall too."""
        while True:
            signal.setitimer(signal.ITIMER_REAL, STALL_SECONDS, 1)
            try:
                batch = next(batches)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            yield batch

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside, a signal need not wait for the end of a step. Enter on all ranks."""
        self.at_once = True
        if ranks.on_any([bool(self)])[0]:  # it came during the save
            raise Stopped(DURING_EVALUATION)
        yield
        self.at_once = False

    def __bool__(self) -> bool:
        return self.signalled or any(has_ended(launcher) for launcher in self.launchers)

    def __exit__(self, *exception: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
