"""The class file: the names of the classes and, where needed, the mask values or colours that stand for them."""

import re
import unicodedata
from pathlib import Path

from beit_adapt.errors import UserError
from beit_adapt.files import numbered_lines
from uda_seg.masks import IGNORE, Coding, colour_value, describe_value

IGNORED_NAME = "ignore"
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
                raise UserError(f"{where}: {describe_value(value)} already stands for '{meanings[value]}'.")

    valued = set(meanings.values())
    names = [name for name in lines if name != IGNORED_NAME or name not in valued]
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
