"""Targets read from a data set's own folders: ImageNet and its -R, -C and -O variants, ObjectNet, or a user's."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from more_itertools import flatten, map_reduce

from beit_adapt.console import say
from beit_adapt.data.class_sets import class_indices
from beit_adapt.data.images import find_images
from beit_adapt.errors import UserError, some
from beit_adapt.files import aliases, numbered_lines, read_json
from openset_eval.lists import Targets, plain_path


def _objectnet_classes(mappings: Path) -> dict[str, list[int]]:
    """The ImageNet indices of each folder that has any."""
    names = [name for _, name in numbered_lines(mappings / "imagenet_to_label_2012_v2")]
    lines = read_json(mappings / "pytorch_to_imagenet_2012_id.json")
    indices = {names[line]: int(index) for index, line in lines.items()}
    imagenet_names = read_json(mappings / "objectnet_to_imagenet_1k.json")
    return {
        folder: [indices[name.strip()] for name in imagenet_names[label].split(";")]
        for folder, label in read_json(mappings / "folder_to_objectnet_label.json").items()
        if label in imagenet_names
    }


def _loosely(name: str) -> str:
    return re.sub(r"[-_ ]+", " ", name.casefold())


def _class_folders(root: Path, paths: list[str], classes: Collection[str]) -> list[str]:
    """The class that each image's folders name, or else the folder that it lies in."""
    spellings = map_reduce(classes, _loosely)

    def named_by(folders: Iterable[str]) -> set[str]:
        """Case and separators count only where they tell two classes apart."""
        matches = ([folder] if folder in classes else spellings.get(_loosely(folder), []) for folder in folders)
        return set(flatten(matches))

    @cache
    def class_of(place: str) -> str:
        folders = unicodedata.normalize("NFC", place or root.name).split("/")
        # The innermost is ImageNet-C's way and the topmost fine-tuning's. A number between them is a severity.
        named = named_by({folders[0], folders[-1]}) or named_by(name for name in folders if not name.isdecimal())
        if len(named) > 1:
            raise UserError(f"{root / place} names several classes: {some(sorted(named))}. Give a list file.")
        return named.pop() if named else folders[-1]

    return [class_of(path.rpartition("/")[0]) for path in paths]


def _is_objectnet(folder: Path) -> bool:
    return (folder / "mappings").is_dir() and (folder / "images").is_dir()


def _in_imagenet_o(path: str) -> bool:
    return re.search(r"(^|/)imagenet[-_ ]?o/", path, re.IGNORECASE) is not None


def read_folder(root: Path, class_names: Sequence[str], all_unknown: bool | None) -> Targets:
    """A folder that names none of the model's classes is unknown."""
    if _is_objectnet(root):
        if len(class_names) != 1000:
            raise UserError(f"{root} is ObjectNet, which needs a model of ImageNet's 1,000 classes.")
        paths = [f"images/{name}" for name in find_images(root / "images")]
        classes = _objectnet_classes(root / "mappings")
    else:
        paths, classes = find_images(root), {name: [index] for name, index in class_indices(class_names).items()}
    inner = {root / path.partition("/images/")[0] for path in paths if "/images/" in path}
    if objectnet := next(filter(_is_objectnet, inner), None):
        raise UserError(f"{objectnet} is ObjectNet, which has its own class names. Give that folder, or a list file.")
    unknown = len(class_names)
    if all_unknown or (all_unknown is None and any(_in_imagenet_o(f"{place.name}/") for place in aliases(root))):
        return Targets(root, paths, np.full(len(paths), unknown))

    folders = _class_folders(root, paths, classes)
    if classes.keys().isdisjoint(folders):
        say(f"No folder in {root} names one of the model's classes, so the images count as unlabelled.")
        return Targets(root, paths, None)
    remarks = []
    if strangers := sorted(set(folders) - classes.keys()):
        remarks.append(f"These folders are not among the model's classes, so they count as unknown: {some(strangers)}.")
    labels = np.array([classes.get(folder, [unknown])[0] for folder in folders])
    if all_unknown is None:
        labels[list(map(_in_imagenet_o, paths))] = unknown
    return Targets(root, paths, labels, {first: others for first, *others in classes.values() if others}, remarks)


def contradictions(targets: Targets, class_names: Sequence[str]) -> list[str]:
    """A list that numbers only its own classes would score as if the model were wrong. Folders can give that away."""
    if targets.labels is None:
        return []
    numbers = {_loosely(name): number for name, number in class_indices(class_names).items() if not name.isdecimal()}

    def is_odd(folder: str, label: int) -> bool:
        is_another = label < len(class_names) and _loosely(folder) != _loosely(class_names[label])
        return is_another and numbers.get(_loosely(folder), label) not in (label, *targets.also_right.get(label, ()))

    folders = (plain_path(path).rpartition("/")[0].rpartition("/")[2] for path in targets.paths)
    pairs = Counter(zip(folders, targets.labels.tolist(), strict=True))
    if not (odd := Counter({pair: count for pair, count in pairs.items() if is_odd(*pair)})):
        return []
    (folder, label), _ = odd.most_common(1)[0]
    return [
        f"{odd.total():,} labels contradict their folders, so the figures may be wrong. Images in {folder}/ have the "
        f"label {label}, the model's '{class_names[label]}'; its '{folder}' is {numbers[_loosely(folder)]}."
    ]
