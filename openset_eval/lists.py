"""VisDA's image lists: one `path label` a line."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from beit_adapt.data.images import SUFFIXES
from beit_adapt.errors import UserError, some
from beit_adapt.files import beside, numbered_lines

# A path runs to its last image suffix, so it may hold spaces and commas.
LINE = re.compile(rf"""["']?(.*(?:{"|".join(map(re.escape, SUFFIXES))}))["']?(?:[\s,;]+(.*))?""", re.IGNORECASE)
SEPARATORS = re.compile(r"""[\s,;"']+""")
MAX_LINE = 8192


@dataclass
class Targets:
    """The images to score, in order."""

    root: Path
    paths: list[str]
    """As the list spells them, which is how a submission repeats them."""
    labels: np.ndarray | None
    also_right: dict[int, list[int]] = field(default_factory=dict)
    """For a label, the other classes that count as correct."""
    remarks: list[str] = field(default_factory=list)
    """What a reader of the figures should know about the labels."""

    def file(self, index: int) -> Path:
        return self.root / plain_path(self.paths[index])


def plain_path(path: str) -> str:
    return path.replace("\\", "/").removeprefix("<root>/").removeprefix("./")


def path_key(path: str) -> str:
    """Equal for all spellings of one path."""
    return unicodedata.normalize("NFC", plain_path(path))


def rows(file: Path, form: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each line's number, image path and further fields. A header above the first path is passed over."""
    started = False
    for number, line in numbered_lines(file):
        if len(line) <= MAX_LINE and (match := LINE.fullmatch(line)):
            started = True
            yield number, match[1], [part for part in SEPARATORS.split(match[2] or "") if part]
        elif SEPARATORS.sub("", line) and (started or "/" in line or line[-1].isdigit()):
            raise UserError(f"{file}, line {number}: expected '{form}' with an image's path, but found {line[:80]!r}.")
    if not started:
        raise UserError(f"{file} has no lines of the form '{form}'.")


def class_number(text: str, where: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}(\.0+)?", text):
        raise UserError(f"{where}: '{text}' is not a class number. Classes count from 0, and unknown ones come last.")
    return int(float(text))


def read_list(file: Path, root: Path | None) -> Targets:
    paths: list[str] = []
    labels: list[int] = []
    lines: dict[str, int] = {}
    for number, path, fields in rows(file, "path label"):
        if (earlier := lines.setdefault(path_key(path), number)) != number:
            raise UserError(f"{file}, line {number}: {path} is already on line {earlier}.")
        if len(fields) > 1:
            raise UserError(f"{file}, line {number}: expected 'path label', but found more. Is this a submission?")
        paths.append(path)
        if fields:
            labels.append(class_number(fields[0], f"{file}, line {number}"))
        if labels and len(labels) != len(paths):
            raise UserError(f"{file}, line {number}: some lines have a label and some do not. Label all or none.")
    return Targets(root or beside(file, plain_path(paths[0])), paths, np.array(labels) if labels else None)


def require_class_numbers(targets: Targets, class_names: Sequence[str], file: Path) -> None:
    """Classes named 1 to 5 have the numbers 0 to 4. Only a label that is no name shows that a list knows it."""
    if targets.labels is None or not all(map(str.isdecimal, class_names)):
        return
    names, labels = set(map(int, class_names)), set(np.unique(targets.labels).tolist())
    only_numbers = set(range(len(names))) - names
    if only_numbers and labels & names and not labels & only_numbers:
        raise UserError(
            f"The labels in {file} look like the names of the model's classes ({some(class_names)}). A list counts "
            f"classes from 0, so '{class_names[0]}' is 0. Renumber it or, if it already counts so, add "
            f"--known_classes {len(names)}."
        )
