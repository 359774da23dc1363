"""`beit-adapt shard`: an image folder to shuffled webdataset shards, in the layout of timm's ImageNet."""

import json

import numpy as np
from more_itertools import sliced
from webdataset import TarWriter

from beit_adapt.console import Progress, say
from beit_adapt.data.image_sets import NO_LABEL, FolderImages, split_folder
from beit_adapt.data.images import opened
from beit_adapt.data.shards import FORMAT_VERSION, INFO_FILE
from beit_adapt.errors import DamagedImage, UserError
from beit_adapt.files import published, require_empty, write_json
from beit_adapt.settings import ShardSettings


def _sample(images: FolderImages, index: int) -> dict[str, str | bytes]:
    """The file's bytes as they are. Keys are numbers, because a dot in a name would end its key."""
    path = images.source(index)
    with opened(path, path):
        content = path.read_bytes()
    sample: dict[str, str | bytes] = {"__key__": f"{index:09d}", path.suffix[1:].lower(): content}
    sample["json"] = json.dumps({"filename": str(images.names[index])}).encode()
    if (label := images.label_or_none(index)) != NO_LABEL:
        sample["cls"] = str(label).encode()
    return sample


def run(settings: ShardSettings) -> None:
    require_empty(settings.out)
    if not settings.images.is_dir():
        raise UserError(f"{settings.images} is a file. Give a folder of images.")
    images = FolderImages(split_folder(settings.images, "train"))
    order = np.random.default_rng(settings.seed).permutation(len(images)).tolist()
    lengths: dict[str, int] = {}
    with published(settings.out) as draft, Progress("Sharding", len(order)) as progress:
        draft.mkdir()
        for members in sliced(order, settings.samples_per_shard):
            name = f"shard-{len(lengths):06d}.tar"
            lengths[name] = 0
            with (draft / name).open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
                for index in members:
                    try:
                        writer.write(_sample(images, index))
                        lengths[name] += 1
                    except DamagedImage as damage:
                        say(f"Left out: {damage}")
                    progress.advance()
        if not (written := sum(lengths.values())):
            raise UserError(f"None of the images in {settings.images} can be read.")
        split = {
            "num_samples": written,
            "filenames": list(lengths),
            "shard_lengths": list(lengths.values()),
            "shard_bytes": [(draft / name).stat().st_size for name in lengths],
        }
        info = {"format_version": FORMAT_VERSION, "class_names": images.class_names, "splits": {"train": split}}
        write_json(draft / INFO_FILE, info)
    say(f"Wrote {written} of {len(images)} images as {len(lengths)} shard(s) in {settings.out}.")
