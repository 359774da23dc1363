"""`beit-adapt shard`: an image folder to shuffled webdataset shards, in the layout of timm's ImageNet."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import sliced
from webdataset import TarWriter

from beit_adapt.console import Progress, say
from beit_adapt.data.image_sets import NO_LABEL, FolderImages
from beit_adapt.data.images import opened
from beit_adapt.data.loader import read_all
from beit_adapt.data.shards import FORMAT_VERSION, INFO_FILE
from beit_adapt.data.splits import split_folder
from beit_adapt.errors import DamagedImage, ImageOutOfReach, UserError
from beit_adapt.files import checksum, filled, require_empty, write_json
from beit_adapt.settings import ShardSettings


def _readable(images: FolderImages) -> list[int]:
    """Each is decoded, since the header does not show that a file is cut short."""

    def fault(index: int) -> str | None:
        try:
            images.pixels(index)
        except ImageOutOfReach:
            raise
        except DamagedImage as damage:
            return str(damage)
        return None

    faults = list(read_all(fault, len(images), "Checking"))
    for cause in filter(None, faults):
        say(f"Left out: {cause}")
    return [index for index, cause in enumerate(faults) if cause is None]


def _sample(images: FolderImages, index: int, label: int) -> dict[str, str | bytes]:
    """The file's bytes as they are. Keys are numbers, because a dot in a name would end its key."""
    path = images.source(index)
    with opened(path, path):
        content = path.read_bytes()
    sample: dict[str, str | bytes] = {"__key__": f"{index:09d}", path.suffix[1:].lower(): content}
    sample["json"] = json.dumps({"filename": str(images.names[index])}).encode()
    if label != NO_LABEL:
        sample["cls"] = str(label).encode()
    return sample


def _write_split(
    images: FolderImages, labels: dict[int, int], prefix: str, folder: Path, settings: ShardSettings
) -> dict[str, Any]:
    """Returns its entry in the list. `labels` takes the folder's class numbers to those that are written."""
    order = np.random.default_rng(settings.seed).permutation(_readable(images)).tolist()
    if not order:
        raise UserError(f"None of the images in {images.root} can be read.")
    lengths: dict[str, int] = {}
    with Progress("Sharding", len(order)) as progress:
        for members in sliced(order, settings.samples_per_shard):
            name = f"{prefix}-{len(lengths):06d}.tar"
            lengths[name] = len(members)
            with (folder / name).open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
                for index in members:
                    writer.write(_sample(images, index, labels.get(images.label_or_none(index), NO_LABEL)))
                    progress.advance()
    say(f"Wrote {len(order)} of {len(images)} images in {images.root} as {len(lengths)} shard(s) in {settings.out}.")
    return {
        "num_samples": len(order),
        "filenames": list(lengths),
        "shard_lengths": list(lengths.values()),
        "shard_bytes": [(folder / name).stat().st_size for name in lengths],
        "shard_checksums": [checksum(folder / name) for name in lengths],
    }


def run(settings: ShardSettings) -> None:
    require_empty(settings.out)
    if not settings.images.is_dir():
        raise UserError(f"{settings.images} is a file. Give a folder of images.")
    training = FolderImages(split_folder(settings.images, "train"))
    classes = training.class_names
    sets = {"train": (training, {number: number for number in range(len(classes))})}
    if training.root != settings.images:
        try:
            held_out = FolderImages(split_folder(settings.images, "validation"))
            sets["validation"] = held_out, dict(enumerate(held_out.label_map(classes))) if classes else {}
        except UserError as cause:
            say(f"Only the training images are sharded: {cause}")
    with filled(settings.out) as draft:
        splits = {
            split: _write_split(images, labels, split if len(sets) > 1 else "shard", draft, settings)
            for split, (images, labels) in sets.items()
        }
        write_json(draft / INFO_FILE, {"format_version": FORMAT_VERSION, "class_names": classes, "splits": splits})
