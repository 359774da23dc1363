"""Reading users' text, publishing files whole or not at all, and the cache."""

import csv
import hashlib
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from beit_adapt.errors import UserError

MAX_TEXT_BYTES = 4 << 30
MAX_NAME_BYTES = 255
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
CONTENTS = ".contents"
RUN_RECORD_FILE = ".started-with.yaml"  # users edit a run's config.yaml, so that cannot be what is compared
Arrays = dict[str, np.ndarray]


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold something, stripped, without `#` comment lines."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB for a text file.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if (text := line.strip()) and not text.startswith("#"):
                    yield number, text
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def aliases(path: Path) -> tuple[Path, Path]:
    """What a link points to, and the link. Either may have the name or the neighbouring file that matters."""
    return path.resolve(), path


def has_suffix(path: Path, suffix: str) -> bool:
    return any(place.suffix == suffix for place in aliases(path))


def beside(path: Path, name: str) -> Path:
    """The folder in which `name` lies beside `path`."""
    return next((place.parent for place in aliases(path) if (place.parent / name).exists()), path.parent)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def require_version(stored: object, known: int, source: object) -> None:
    if stored != known:
        raise UserError(f"{source} has format version {stored}. Upgrade beit-adapt to open it.")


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


@contextmanager
def csv_rows(path: Path, header: Iterable[str]) -> Iterator[Any]:
    """A writer for a table that is published whole."""
    with published(path) as draft, draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(header)
        yield rows


def spreadsheet_text(text: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


def spreadsheet_path(path: str) -> str:
    """The same, in a way that still names the file."""
    return f"./{path}" if path.startswith(FORMULA_STARTS) else path


def require_empty(folder: Path) -> None:
    if folder.exists() and any(not entry.name.startswith(".partial-") for entry in folder.iterdir()):
        raise UserError(f"--out: {folder} is not empty, and nothing is overwritten. Choose another folder.")


def cache_folder(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "beit-adapt"
    folder = Path(os.environ.get("BEIT_ADAPT_CACHE") or default) / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"The cache cannot be made ({error}). Set $BEIT_ADAPT_CACHE to another folder.") from None
    return folder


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


def cached_arrays(kind: str, key: Iterable[object], compute: Callable[[], Arrays]) -> Arrays:
    """Compute once for each key. Other processes that want the same arrays wait for them."""
    path = cache_folder(kind) / f"{digest(key)}.npz"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            arrays: dict[str, Any] = compute()
            with published(path, by_any_node=True) as draft:
                np.savez(draft, **arrays)
    with np.load(path) as stored:
        return dict(stored)
