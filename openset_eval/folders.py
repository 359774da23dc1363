"""Targets read from a data set's own folders: ImageNet and its -R, -C and -O variants, ObjectNet, or a user's."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from beit_adapt.console import say
from beit_adapt.data.class_sets import class_indices
from beit_adapt.data.images import find_images
from beit_adapt.errors import UserError, some
from beit_adapt.files import aliases, numbered_lines, read_json
from openset_eval.lists import Targets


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


def _class_folder(root: Path, path: str, classes: dict[str, list[int]]) -> str:
    """The folder that an image lies in, as in ImageNet-C, or the topmost, as in fine-tuning."""
    folders = unicodedata.normalize("NFC", path if "/" in path else f"{root.name}/{path}").split("/")[:-1]
    if len(named := sorted(classes.keys() & {folders[0], folders[-1]})) > 1:
        raise UserError(f"{root / path} lies in the folders of several classes: {some(named)}. Give a list file.")
    return named[0] if named else folders[-1]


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

    folders = [_class_folder(root, path, classes) for path in paths]
    if classes.keys().isdisjoint(folders):
        say(f"No folder in {root} names one of the model's classes, so the images count as unlabelled.")
        return Targets(root, paths, None)
    if strangers := sorted(set(folders) - classes.keys()):
        say(f"These folders are not among the model's classes, so they count as unknown: {some(strangers)}.")
    labels = np.array([classes.get(folder, [unknown])[0] for folder in folders])
    if all_unknown is None:
        labels[list(map(_in_imagenet_o, paths))] = unknown
    return Targets(root, paths, labels, {first: others for first, *others in classes.values() if others})
