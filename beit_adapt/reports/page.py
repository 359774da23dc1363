"""The parts of a page, and writing it. All text goes through the template's escaping; none is drawn into a chart."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from beit_adapt.publishing import published

RELOAD_SECONDS = 60


class Cell(NamedTuple):
    text: str
    bar: float | None = None
    """From 0 to 1."""
    shade: float = 0.0
    swatch: str | None = None

    def __str__(self) -> str:
        return self.text


Row = Sequence[str | Cell]


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Row]
    matrix: bool = False
    """Many narrow columns, under upright headings."""


class Picture(NamedTuple):
    caption: str
    content: bytes
    media_type: str
    legend: Sequence[tuple[str, str]] = ()
    """Names and their colours."""

    @property
    def address(self) -> str:
        return f"data:{self.media_type};base64,{b64encode(self.content).decode()}"


class Section(NamedTuple):
    title: str
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    folded: bool = False


def write_page(path: Path, title: str, note: str, sections: Sequence[Section], live: bool = False) -> None:
    """Empty tables and sections are left out. A `live` page reloads itself."""
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    filled = [section._replace(tables=[table for table in section.tables if table.rows]) for section in sections]
    page = templates.get_template("page.html").render(
        title=title,
        note=note,
        sections=[section for section in filled if section.tables or section.pictures],
        reload_seconds=RELOAD_SECONDS * live,
    )
    with published(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
