"""What users see: notes, tables and progress. Only the first rank shows them, and users' text is never markup."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table

Item = TypeVar("Item")

ADVANCES_IN_RATE = 200
SECONDS_BETWEEN_PLAIN_LINES = 30
MAX_LOG_WIDTH = 240
console = Console(markup=False, highlight=False, emoji=False, quiet=os.environ.get("RANK", "0") != "0")


def say(text: str) -> None:
    console.print(text, soft_wrap=True)


def warn(text: str) -> None:
    """From whichever rank or loader met the fault."""
    print(text, file=sys.stderr)


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.2f}"


def with_interval(figures: dict[str, Any], name: str) -> str:
    interval = figures.get(f"{name}_interval")
    return percent(figures[name]) + (f" [{interval[0]:.1f}, {interval[1]:.1f}]" if interval else "")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for position, name in enumerate(header):
        table.add_column(name, justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    if not console.is_terminal:  # a log has no edge to break lines at
        table.width = console.measure(table, options=console.options.update_width(MAX_LOG_WIDTH)).maximum
    say(title)
    console.print(table, crop=False)


class Progress:
    """A bar with rate and time left on a terminal; a plain line now and then in a log."""

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self.title, self.total, self.done = title, total, done
        self.note = ""
        self.last_line = time.monotonic()
        # The pace changes within a run, as when the teacher starts or the images grow.
        self.recent = deque([(self.last_line, done)], maxlen=ADVANCES_IN_RATE)
        columns = progress.BarColumn(bar_width=20), progress.TextColumn("{task.description}", markup=False)
        self.bar = progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.task = self.bar.add_task(title, total=total, completed=done)

    def __enter__(self) -> "Progress":
        if console.is_terminal:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if console.is_terminal:
            self.bar.stop()

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        then, done_then = self.recent[0]
        self.recent.append((now, self.done))
        rate = (self.done - done_then) / max(now - then, 1e-9)
        line = f"{self.title} {self.done}/{self.total}, {rate:.3g}/s, {duration((self.total - self.done) / rate)} left"
        self.bar.update(self.task, completed=self.done, description=f"{line}  {self.note}")
        if not console.is_terminal and now - self.last_line >= SECONDS_BETWEEN_PLAIN_LINES:
            self.last_line = now
            say(f"{line}  {self.note}".rstrip())


def track(items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    with Progress(title, total) as bar:
        for item in items:
            yield item
            bar.advance()
