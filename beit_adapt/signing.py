"""Outputs that a command may write again. A hidden checksum beside each tells it from another's or an edited file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from beit_adapt.digests import checksum
from beit_adapt.errors import UserError


def _signature(path: Path) -> Path:
    return path.with_name(f".{path.stem}.sha256")


def _is_ours(path: Path) -> bool:
    return _signature(path).exists() and _signature(path).read_text() == checksum(path)


def require_replaceable(path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise UserError(f"--out: beit-adapt did not write {path}, or it was edited since. Choose another folder.")


@contextmanager
def signed(path: Path) -> Iterator[Path]:
    """Enter before any long work, so that a refusal comes first."""
    require_replaceable(path)
    yield path
    if path.exists():
        _signature(path).write_text(checksum(path))
