"""Tables in which users' text stays text."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from beit_adapt.publishing import published

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
