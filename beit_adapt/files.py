"""Reading users' files, which may be links."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from beit_adapt.errors import UserError

MAX_TEXT_BYTES = 4 << 30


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
