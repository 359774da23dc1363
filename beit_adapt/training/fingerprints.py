"""Recognising a file or folder at another path, from a bounded sample of its content."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from beit_adapt.data.images import is_clutter
from beit_adapt.digests import digest

FOLDERS, FILES_PER_FOLDER, BYTES_PER_FILE = 100, 2, 1 << 16


def _sampled_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, inner, files in islice(os.walk(path, followlinks=True), FOLDERS):
        inner[:] = sorted(name for name in inner if not is_clutter(name))
        names = sorted(name for name in files if not is_clutter(name))
        yield from filter(Path.is_file, (Path(folder, name) for name in names[:FILES_PER_FOLDER]))


def fingerprint(path: Path) -> str:
    marks = []
    for sampled in _sampled_files(path):
        with suppress(OSError), sampled.open("rb") as file:  # whoever needs the file names its fault
            marks.append((sampled.stat().st_size, zlib.crc32(file.read(BYTES_PER_FILE))))
    return digest(marks)
