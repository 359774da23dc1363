"""The class file: the names of the classes and, where needed, the mask values or colours that stand for them."""

import re
import unicodedata
from pathlib import Path

from beit_adapt.console import say
from beit_adapt.data.class_sets import CITYSCAPES_CLASSES
from beit_adapt.digests import checksum
from beit_adapt.errors import UserError, some
from beit_adapt.files import beside, numbered_lines
from uda_seg.layouts import LabelledSplit
from uda_seg.masks import COLOUR, IGNORE, Coding, colour_value, describe_value

CLASS_FILE, IGNORED_NAME = "classes.txt", "ignore"
VALUE = re.compile(r"#(?P<hex>[0-9a-fA-F]{6})\b|[(\[]?(\d+)\s*,\s*(\d+)\s*,\s*(\d+)(?!\s*,|\d)[)\]]?|(?P<number>\d+)")
FORMS = "Write one class a line, as 'road', 'road: 7', 'road: 7 8', 'road: 128,64,128' or 'road: #804080'."


def _parse_values(text: str, where: str) -> list[int]:
    if not text or VALUE.sub("", text).strip(" \t,;"):
        raise UserError(f"{where}: '{text}' is not a list of mask values or colours. {FORMS}")
    values = []
    for match in VALUE.finditer(text):
        if match["number"]:
            parts = [int(match["number"])]
        else:
            parts = list(bytes.fromhex(match["hex"])) if match["hex"] else [int(part) for part in match.group(2, 3, 4)]
        if max(parts) > (65535 if match["number"] else 255):
            raise UserError(f"{where}: {match[0]} is too large for a mask. {FORMS}")
        values.append(parts[0] if match["number"] else colour_value(*parts))
    return values


def _refuse_tables(path: Path, names: list[str]) -> None:
    """`0 road` or `road,7` would otherwise pass as names, and their numbers would be ignored."""
    if len(names) == 1 and re.search(r"[,;\t]", names[0]):
        raise UserError(f"{path} has all its classes on one line. {FORMS}")
    numbered = [name for name in names if re.search(r"^\d+[.)]?[\s,;=]|[\s,;=(]\d+\)?$|#[0-9a-fA-F]{6}$", name)]
    if len(numbered) >= max(2, len(names) - 1):  # all but a header
        raise UserError(f"{path}: it is unclear whether the number in '{numbered[0]}' is a mask value. {FORMS}")


def read_class_file(path: Path) -> Coding:
    lines: dict[str, int] = {}
    meanings: dict[int, str] = {}
    for number, line in numbered_lines(path):
        where = f"{path}, line {number}"
        name, colon, values = (part.strip() for part in unicodedata.normalize("NFC", line).partition(":"))
        if not name or name in lines:
            raise UserError(f"{where}: " + (f"'{name}' is already on line {lines[name]}." if name else FORMS))
        lines[name] = number
        for value in _parse_values(values, where) if colon else []:
            if meanings.setdefault(value, name) != name:
                raise UserError(f"{where}: {describe_value(value)} already stands for '{meanings[value]}'. {FORMS}")

    valued = set(meanings.values())
    names = [name for name in lines if name.lower() != IGNORED_NAME or name not in valued]
    bare = [name for name in names if name not in valued]
    if bare and len(bare) < len(names):
        raise UserError(f"{path}, line {lines[bare[0]]}: '{bare[0]}' has no mask value, though other classes do.")
    _refuse_tables(path, bare)
    if not 2 <= len(names) < IGNORE:
        raise UserError(
            f"{path} names {len(names)} class(es), but 2 to {IGNORE - 1} are needed, the background included."
        )
    classes = {value: names.index(name) if name in names else IGNORE for value, name in meanings.items()}
    return Coding.from_pairs(tuple(names), tuple(classes.items()))


def nearby_class_file(data: LabelledSplit) -> Path | None:
    """In the set's folder or beside it. A benchmark has its own classes."""
    places = () if data.layout.ids else (data.root, beside(data.root, CLASS_FILE))
    return next((folder / CLASS_FILE for folder in places if (folder / CLASS_FILE).is_file()), None)


def find_coding(source: LabelledSplit, class_file: Path | None) -> Coding:
    if class_file is None and source.layout.ids:
        return Coding.plain(CITYSCAPES_CLASSES)
    if (class_file := class_file or nearby_class_file(source)) is None:
        raise UserError(f"--classes: {source.root} needs a class file, with one class name a line in the masks' order.")
    coding = read_class_file(class_file)
    say(f"{len(coding.class_names)} classes from {class_file}.")
    return coding


def with_ignored(coding: Coding, label: int | None, *sets: LabelledSplit) -> Coding:
    """A benchmark's masks are read by its own ids, which `coding` does not change."""
    readings = (data.coding(coding) for data in sets)
    if label is not None and all(each is not coding and each.meaning(label) != IGNORE for each in readings):
        raise UserError(f"--ignore_label {label} is for own masks. The values of {sets[0].layout.name} are fixed.")
    return coding.ignoring(label)


def matched_coding(class_file: Path, class_names: tuple[str, ...]) -> Coding:
    """For a set that is scored: its classes are matched to the model's by name."""
    coding = read_class_file(class_file)
    if differing := sorted(set(coding.class_names) ^ set(class_names)):
        raise UserError(f"{class_file} and the model disagree about {some(differing)}. Mend the file, or move it away.")
    say(f"The masks to score are read as {class_file} says.")
    return coding.in_order(class_names)


def scored_coding(data: LabelledSplit, training: Coding, source_checksums: str) -> Coding:
    """A set's own class file goes before the training's, unless it is the source's or a copy of that.

    Numbers that it does not mention stay ignored.
    """
    if (class_file := nearby_class_file(data)) is None or checksum(class_file) in source_checksums:
        return training
    coding = matched_coding(class_file, training.class_names)
    ignored = {value for value, index in training.classes.items() if index == IGNORE and not value & COLOUR}
    return coding.ignoring(*ignored - coding.classes.keys())
