"""Opening whatever `--data` names."""

import os
from itertools import permutations
from pathlib import Path

from beit_adapt.checks import is_url
from beit_adapt.console import say
from beit_adapt.data.image_sets import FolderImages, ImageSet
from beit_adapt.data.images import files_below, is_clutter, is_image
from beit_adapt.data.remote_shards import RemoteShards
from beit_adapt.data.shards import INFO_FILE, LocalShards
from beit_adapt.data.splits import split_folder
from beit_adapt.errors import UserError, some
from beit_adapt.files import has_suffix


def open_images(address: str, split: str = "train") -> ImageSet:
    """Shards or an image folder. `split` chooses where the address holds both a training and a validation set."""
    if is_url(address):
        return RemoteShards(address, split)
    path = Path(address)
    if path.is_file():
        if not has_suffix(path, ".tar"):
            raise UserError(f"{path} is a file. Give a folder of images or of .tar shards.")
        return LocalShards(path.parent, [path.name], split, use_info=False)
    path = split_folder(path, split)
    entries = sorted(entry.name for entry in os.scandir(path) if not is_clutter(entry.name))
    tars = [name for name in entries if name.endswith(".tar")]
    if tars and INFO_FILE not in entries and any(map(is_image, files_below(path))):
        raise UserError(f"{path} holds both images and archives ({some(tars, 3)}). Move one kind away.")
    if tars or INFO_FILE in entries:
        return LocalShards(path, tars, split)
    if inner := sorted(path.glob(f"[!.]*/{INFO_FILE}")):
        raise UserError(
            f"{path} holds shards in {inner[0].parent.name}/, which cannot be mixed with other data. Give that folder, "
            "or shard a folder of links to all the images."
        )
    return FolderImages(path)


def is_trained_on(val: ImageSet, training: ImageSet) -> bool:
    """Says so if the two are one set, and refuses one folder within the other."""
    places = {images: Path(images.address).resolve() for images in (val, training)}
    for (around, outer), (_, inner) in permutations(places.items(), 2):
        if isinstance(around, FolderImages) and outer in inner.parents:
            raise UserError(f"--val: {inner} lies within {outer}, so its images would be both trained on and scored.")
    if same := places[val] == places[training] and val.identity == training.identity:
        say(f"{val.address} has no validation split, so the scores will be those on the training images.")
    return same
