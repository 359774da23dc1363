"""Failures that the command line reports in a few lines, without a traceback."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class DamagedImage(UserError):
    """One image cannot be read. Training replaces it; evaluation stops."""

    among: tuple[str, int] | None = None
    """The name and size of its set, where that is not the set that makes an epoch."""


class ImageOutOfReach(DamagedImage):
    """The disk is at fault and not the file, so what is written to last must not leave the image out."""


class Stopped(BaseException):
    """A signal ended the run early. Like KeyboardInterrupt it can arise anywhere, so no `except Exception` takes it."""


def or_damage(read: Callable[[Key], Value], key: Key) -> Value | DamagedImage:
    """What is read, or the file's own fault. One of the disk is raised."""
    try:
        return read(key)
    except ImageOutOfReach:
        raise
    except DamagedImage as damage:
        return damage


def some(items: Collection[object], limit: int = 8) -> str:
    """List the first few items for a message."""
    shown = ", ".join(str(item) for item in islice(items, limit))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def require_finite(finite: object) -> None:
    """NaN has an argmax too, so a broken model would still give classes and scores."""
    if not finite:
        raise UserError(
            "The model's outputs are not finite. Its training may have diverged, as at too high a learning rate; "
            "otherwise try fp32 as the precision."
        )
