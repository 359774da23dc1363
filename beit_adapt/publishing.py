"""Files and folders that appear whole or not at all."""

import json
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from beit_adapt.digests import digest
from beit_adapt.errors import UserError

MAX_NAME_BYTES = 255
CONTENTS = ".contents"


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def published(path: Path, by_any_node: bool = False) -> Iterator[Path]:
    """Give a hidden name to write a file or folder under, and rename it to `path` once it is whole and on disk.

    `by_any_node` is for the cache: on some shared disks, a lock keeps out only the processes of its own node.
    """
    writer = f"{platform.node()}-" if by_any_node else ""
    name = f".partial-{writer}{path.name}"
    draft = path.with_name(name if len(os.fsencode(name)) <= MAX_NAME_BYTES else f".partial-{digest([name])}")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            descriptor = os.open(written, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        draft.replace(path)
    finally:
        _remove(draft)


@contextmanager
def filled(folder: Path) -> Iterator[Path]:
    """`published` for --out. An empty folder there has to stay: it may be a mount point, or hold the user's shell."""
    with published(contents := folder / CONTENTS if folder.exists() else folder) as draft:
        draft.mkdir()
        yield draft
    if contents != folder:
        for entry in sorted(contents.iterdir()):
            entry.replace(folder / entry.name)
        contents.rmdir()


def write_json(path: Path, content: Any) -> None:
    with published(path) as draft:
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")  # JSON reads such an escape back


def require_empty(folder: Path) -> None:
    if folder.exists() and any(not entry.name.startswith(".partial-") for entry in folder.iterdir()):
        raise UserError(f"--out: {folder} is not empty, and nothing is overwritten. Choose another folder.")
