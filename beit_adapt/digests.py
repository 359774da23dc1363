"""Short values that change whenever a file or an object does."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def digest(parts: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(ascii(part).encode())
    return hashed.hexdigest()[:32]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> tuple[str, int, int]:
    """Changes whenever the file does."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns
