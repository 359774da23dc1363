"""`beit-adapt shard`: an image folder to shuffled webdataset shards, in the layout of timm's ImageNet."""

import io
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from more_itertools import flatten, sliced
from webdataset import TarWriter

from beit_adapt.console import say
from beit_adapt.data.image_sets import NO_LABEL, FolderImages
from beit_adapt.data.images import opened
from beit_adapt.data.loader import read_all
from beit_adapt.data.pixels import resize_pixels, to_image
from beit_adapt.data.shards import FORMAT_VERSION, INFO_FILE
from beit_adapt.data.splits import split_folder
from beit_adapt.digests import checksum, digest
from beit_adapt.errors import DamagedImage, UserError, or_damage
from beit_adapt.files import read_json
from beit_adapt.publishing import published, require_empty, write_json
from beit_adapt.settings import ShardSettings

DRAFTS = ".partial-shards"  # finished shards wait here for the rest, so that a stopped command can continue
JPEG_QUALITY = 95


class _Content(NamedTuple):
    suffix: str
    shrunk: bytes | None
    """None where the file is stored as it is."""


class _Shard(NamedTuple):
    tar: Path
    members: Sequence[int]
    made_from: str

    @property
    def record(self) -> Path:
        return self.tar.with_suffix(".json")

    def is_written(self) -> bool:
        return self.tar.exists() and self.record.exists() and read_json(self.record)["made_from"] == self.made_from


def _stamp(path: Path) -> tuple[int, ...]:
    """Changes with a file's permissions too, since those can mend a fault."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


class _SplitWriter:
    """`labels` takes the folder's class numbers to those that are written."""

    def __init__(self, images: FolderImages, labels: dict[int, int], settings: ShardSettings) -> None:
        self.images, self.labels, self.settings = images, labels, settings

    def _label(self, index: int) -> int:
        return self.labels.get(self.images.label_or_none(index), NO_LABEL)

    def _content(self, index: int) -> _Content | DamagedImage:
        """Each image is decoded, since its header does not show that it is cut short."""
        if isinstance(pixels := or_damage(self.images.pixels, index), DamagedImage):
            return pixels
        path = self.images.source(index)
        _, height, width = pixels.shape
        if (scale := (self.settings.shorter_side or np.inf) / min(height, width)) >= 1:
            return _Content(path.suffix[1:].lower(), None)
        with opened(path) as header:
            kind = "jpeg" if header.format in ("JPEG", "MPO", "WEBP") else "png"
        smaller = to_image(resize_pixels(pixels, (round(height * scale), round(width * scale)), "bicubic"))
        smaller.save(encoded := io.BytesIO(), kind, quality=JPEG_QUALITY)
        return _Content(kind, encoded.getvalue())

    def _file(self, index: int) -> bytes:
        with opened(path := self.images.source(index), path):
            return path.read_bytes()

    def _sample(self, index: int, content: _Content) -> dict[str, str | bytes]:
        """Keys are numbers, because a dot in a name would end its key."""
        sample: dict[str, str | bytes] = {
            "__key__": f"{index:09d}",
            content.suffix: content.shrunk or self._file(index),
            "json": json.dumps({"filename": str(self.images.names[index])}).encode(),
        }
        return sample if (label := self._label(index)) == NO_LABEL else sample | {"cls": str(label).encode()}

    def _plan(self, name: str, members: Sequence[int]) -> _Shard:
        stamps = [(str(path), _stamp(path)) for path in map(self.images.source, members)]
        made_from = digest([members, stamps, list(map(self._label, members)), self.settings.shorter_side])
        return _Shard(self.settings.out / DRAFTS / name, members, made_from)

    def _write_shard(self, shard: _Shard, contents: Iterator[_Content | DamagedImage]) -> None:
        tar, members = shard.tar, shard.members
        faults = []
        shard.record.unlink(missing_ok=True)
        with published(tar) as draft, draft.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
            for index, content in zip(members, contents, strict=True):
                if isinstance(content, DamagedImage):
                    faults.append(str(content))
                else:
                    writer.write(self._sample(index, content))
        record = {"made_from": shard.made_from, "faults": faults, "checksum": checksum(tar)}
        write_json(shard.record, record | {"length": len(members) - len(faults)})

    def write(self, prefix: str) -> dict[str, Any]:
        """Returns the split's entry in the list."""
        images, settings = self.images, self.settings
        order = np.random.default_rng(settings.seed).permutation(len(images)).tolist()
        groups = enumerate(sliced(order, settings.samples_per_shard))
        planned = [self._plan(f"{prefix}-{number:06d}.tar", members) for number, members in groups]
        missing = [shard for shard in planned if not shard.is_written()]
        if kept := len(planned) - len(missing):
            say(f"Continuing with {kept:,} of {len(planned):,} shards already written.")
        unread = [index for shard in missing for index in shard.members]
        contents = read_all(lambda at: self._content(unread[at]), len(unread), "Sharding")
        for shard in missing:
            self._write_shard(shard, islice(contents, len(shard.members)))
        next(contents, None)  # ends the loaders and the bar

        records = {shard.tar: read_json(shard.record) for shard in planned}
        faults = sorted(flatten(record["faults"] for record in records.values()))
        if 2 * len(faults) > len(images):
            raise UserError(f"{len(faults):,} of the {len(images):,} images in {images.root} fail so: {faults[0]}")
        for cause in faults:
            say(f"Left out: {cause}")
        records = {tar: record for tar, record in records.items() if record["length"]}
        count = len(images) - len(faults)
        say(f"Wrote {count} of {len(images)} images in {images.root} as {len(records)} shard(s) in {settings.out}.")
        return {
            "num_samples": count,
            "filenames": [tar.name for tar in records],
            "shard_lengths": [record["length"] for record in records.values()],
            "shard_bytes": [tar.stat().st_size for tar in records],
            "shard_checksums": [record["checksum"] for record in records.values()],
        }


def _move_into_place(out: Path) -> None:
    for name in flatten(split["filenames"] for split in read_json(out / INFO_FILE)["splits"].values()):
        if not (out / name).exists():
            (out / DRAFTS / name).replace(out / name)
    shutil.rmtree(out / DRAFTS)


def run(settings: ShardSettings) -> None:
    if (settings.out / INFO_FILE).exists() and (settings.out / DRAFTS).exists():
        _move_into_place(settings.out)
        say(f"An earlier command had written all its shards, which are now in {settings.out}.")
        return
    require_empty(settings.out)
    if not settings.images.is_dir():
        raise UserError(f"{settings.images} is a file. Give a folder of images.")
    training = FolderImages(split_folder(settings.images, "train"))
    classes = training.class_names
    writers = {"train": _SplitWriter(training, {number: number for number in range(len(classes))}, settings)}
    if training.root != settings.images:
        try:
            held_out = FolderImages(split_folder(settings.images, "validation"))
            labels = dict(enumerate(held_out.label_map(classes))) if classes else {}
            writers["validation"] = _SplitWriter(held_out, labels, settings)
        except UserError as cause:
            say(f"Only the training images are sharded: {cause}")
    splits = {split: writer.write(split if len(writers) > 1 else "shard") for split, writer in writers.items()}
    # The list comes first, and shows up any missing shard.
    write_json(settings.out / INFO_FILE, {"format_version": FORMAT_VERSION, "class_names": classes, "splits": splits})
    _move_into_place(settings.out)
