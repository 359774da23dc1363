"""Telling training data from held-out data by name, among folders, shards or the entries of a list."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from more_itertools import map_reduce

from beit_adapt.console import say
from beit_adapt.data.images import is_clutter, is_image
from beit_adapt.errors import UserError, some

SPLIT_WORD = re.compile(
    r"(?<![a-z])((?P<train>train(ing|val)?)|(?P<val>val(id|idation)?|eval)|(?P<test>test(ing)?))(set|data)?(?![a-z])",
    re.IGNORECASE,
)


def kind_of(name: str) -> str | None:
    """By a whole word, as in seg_train or imagenet1k-validation-00.tar."""
    found = (kind for kind in SPLIT_WORD.groupindex for match in SPLIT_WORD.finditer(name) if match[kind])
    return next(found, None)


def in_split(names: Collection[str], split: str, unnamed_train: bool = False) -> list[str]:
    """Empty unless there are both training and held-out names. Without a validation split, the test split serves.

    With `unnamed_train`, the names of no kind are for training if none says so.
    """
    kinds = map_reduce(names, kind_of)
    training, validation, test = (kinds.get(kind, []) for kind in SPLIT_WORD.groupindex)
    if unnamed_train and not training:
        training = kinds.get(None, [])
    if not (training and (validation or test)):
        return []
    if not (chosen := {"train": training, "val": validation or test, "test": test}.get(kind_of(split) or "")):
        raise UserError(f"There is no '{split}' split among {some(training + validation + test)}.")
    return chosen


def split_folder(root: Path, split: str) -> Path:
    """Splits differ in the word alone, unlike classes such as bullet_train and test_tube."""
    entries = [entry for entry in os.scandir(root) if not is_clutter(entry.name)]
    folders = sorted(entry.name for entry in entries if entry.is_dir())
    is_wrapper = len(folders) == 1 and not any(is_image(each.name) or each.name.endswith(".tar") for each in entries)
    if is_wrapper and not (inner := root / folders[0]).is_symlink():  # as unzipping leaves it
        return root if (found := split_folder(inner, split)) == inner else found
    for alike in map_reduce(folders, lambda name: SPLIT_WORD.sub("", name)).values():
        if chosen := in_split(alike, split):
            others = [f"{name}/" for name in folders if name != chosen[0]]
            say(f"{root} holds splits; taking {chosen[0]}/, and not {some(others)}.")
            return root / chosen[0]
    return root
