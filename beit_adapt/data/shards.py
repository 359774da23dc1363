"""Reading webdataset shards by index, from a folder or from a URL."""

import json
import os
import re
import shutil
import time
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from beit_adapt import ranks
from beit_adapt.checks import is_url
from beit_adapt.console import track
from beit_adapt.data.class_sets import imagenet_wnids
from beit_adapt.data.image_sets import NO_LABEL, FolderImages, ImageSet, numbered, split_folder
from beit_adapt.data.images import is_clutter, read_image
from beit_adapt.data.tar_index import index_tar
from beit_adapt.errors import UserError
from beit_adapt.files import cache_folder, digest, file_stamp, published, read_json

FORMAT_VERSION = 1
INFO_FILE = "_info.json"
DEFAULT_CACHE_GB = 200
RETRY_PAUSES = (0, 1, 5, 30, 120, 300)  # seconds


def _pick_split(info: dict[str, Any], split: str, address: str) -> dict[str, Any]:
    if info.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{address} has format version {info['format_version']}. Upgrade beit-adapt to read it.")
    splits = info["splits"]
    if len(splits) == 1:
        return next(iter(splits.values()))
    if split not in splits:
        raise UserError(f"{address} has no '{split}' split, only {', '.join(splits)}.")
    return splits[split]


class Shards(ImageSet):
    """Any sample is one read away, so a run's order can depend on its seed alone."""

    def __init__(self, address: str, names: list[str], lengths: list[int]) -> None:
        self.address, self.names, self.shard_lengths = address, names, lengths
        self.starts = [0, *accumulate(lengths)]
        self.indexes: dict[int, np.ndarray] = {}
        self.identity = digest(zip(names, lengths, strict=True))
        if not self.starts[-1]:
            raise UserError(f"The shards in {address} hold no images.")

    def open_shard(self, shard: int) -> BinaryIO:
        """The shard's file, with its entry in `indexes` filled."""
        raise NotImplementedError

    def keep_index(self, shard: int, rows: np.ndarray) -> None:
        if len(rows) != self.shard_lengths[shard]:
            raise UserError(
                f"{self.names[shard]} in {self.address} holds {len(rows)} samples, but {INFO_FILE} says "
                f"{self.shard_lengths[shard]}. Copy it again."
            )
        self.indexes[shard] = rows

    def _locate(self, index: int) -> tuple[int, int]:
        shard = bisect_right(self.starts, index) - 1
        return shard, index - self.starts[shard]

    def image(self, index: int) -> Image.Image:
        shard, sample = self._locate(index)
        with self.open_shard(shard) as file:
            offset, size, _ = self.indexes[shard][sample]
            content = os.pread(file.fileno(), size, offset)
        return read_image(content, f"Sample {sample} of {self.names[shard]}")

    def label(self, index: int) -> int:
        shard, sample = self._locate(index)
        if shard not in self.indexes:
            self.open_shard(shard).close()
        label = int(self.indexes[shard][sample, 2])
        if not 0 <= label < len(self.class_names):
            raise UserError(f"Sample {sample} of {self.names[shard]} has no .cls member with one of the set's classes.")
        return label

    def require_labels(self) -> None:
        if not self.class_names:
            raise UserError(f"The shards in {self.address} have no classes: no .cls members, or no list of names.")
        for shard, rows in self.indexes.items():
            for sample in np.flatnonzero(rows[:, 2] == NO_LABEL)[:1]:
                self.label(self.starts[shard] + int(sample))

    def name_classes(self, info: dict[str, Any], count: int) -> None:
        is_imagenet = self.names[0].startswith("imagenet1k-")
        self.class_names = tuple(info.get("class_names") or (imagenet_wnids() if is_imagenet else numbered(count)))


class LocalShards(Shards):
    """Every shard is checked before the first sample is read."""

    def __init__(self, folder: Path, tars: list[str], split: str, use_info: bool = True) -> None:
        self.folder = folder
        info = read_json(folder / INFO_FILE) if use_info and (folder / INFO_FILE).exists() else {}
        listed = _pick_split(info, split, str(folder)) if info else {}
        names = listed.get("filenames") or _names_in_split(tars, split)
        if missing := [name for name in names if name not in tars]:
            raise UserError(f"{folder} lacks {len(missing)} of the shards in {INFO_FILE}, first {missing[0]}.")
        for name, size in zip(names, listed.get("shard_bytes", ()), strict=False):
            if (found := (folder / name).stat().st_size) != size:
                raise UserError(f"{folder / name} has {found} bytes, but was written with {size}. Copy it again.")
        # Ranks start at different shards, and find the others' work in the cache.
        first = ranks.rank() * len(names) // ranks.count()
        in_turn = track(names[first:] + names[:first], "Indexing shards", len(names))
        indexes = {name: index_tar(folder / name, str(folder / name)) for name in in_turn}
        super().__init__(str(folder), names, listed.get("shard_lengths") or [len(indexes[name]) for name in names])
        for shard, name in enumerate(names):
            self.keep_index(shard, indexes[name])
        self.name_classes(info, 1 + max(int(rows[:, 2].max(initial=NO_LABEL)) for rows in indexes.values()))

    def open_shard(self, shard: int) -> BinaryIO:
        return (self.folder / self.names[shard]).open("rb", buffering=0)

    def stamps(self) -> list[object]:
        return [file_stamp(self.folder / name) for name in self.names]


def _names_in_split(tars: list[str], split: str) -> list[str]:
    """With no list to go by, file names keep validation shards out of training, and the reverse."""
    training = [name for name in tars if re.search(r"(^|[-_.])train", name)]
    validation = [name for name in tars if re.search(r"(^|[-_.])val", name)]
    return (training if split == "train" else validation) if training and validation else tars


class RemoteShards(Shards):
    """Each shard is streamed into a bounded cache when training first reaches it."""

    def __init__(self, url: str, split: str) -> None:
        self.url = url if "{}" in url else url.rstrip("/") + "/{}"
        try:
            with self._stream(INFO_FILE) as stream:
                info = json.loads(stream.read())
            listed = _pick_split(info, split, url)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{url} did not serve a valid {INFO_FILE}, which lists the shards: {error}") from None
        # The names come from the server, and end up in the user's `pipe:` command.
        if odd := [name for name in listed["filenames"] if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII)]:
            raise UserError(f"{INFO_FILE} lists {odd[0]!r}. Shard names hold only letters, digits, '.', '_' and '-'.")
        super().__init__(url, listed["filenames"], listed["shard_lengths"])
        self.name_classes(info, 0)

    def _stream(self, name: str) -> Any:
        from webdataset import gopen

        return gopen(self.url.replace("{}", name), "rb")

    def _fetch(self, shard: int, path: Path) -> None:
        """A run of days meets network faults, so it waits them out."""
        name = self.names[shard]
        for pause in RETRY_PAUSES:
            time.sleep(pause)
            try:
                with published(path) as draft:
                    with self._stream(name) as stream, draft.open("wb") as file:
                        shutil.copyfileobj(stream, file)
                    self.keep_index(shard, index_tar(draft, name))  # so that a broken download is not kept
                return
            except (OSError, UserError) as error:
                cause = error
        raise UserError(f"{name} could not be fetched from {self.address} in {len(RETRY_PAUSES)} tries: {cause}")

    def open_shard(self, shard: int) -> BinaryIO:
        name, cache = self.names[shard], cache_folder("shards")
        path = cache / f"{digest([self.url, self.identity, name])}.tar"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _make_room(cache)
                self._fetch(shard, path)
            elif shard not in self.indexes:
                self.keep_index(shard, index_tar(path, name))
            return path.open("rb", buffering=0)

    def stamps(self) -> list[object]:
        return [self.url, self.identity]


def _make_room(cache: Path) -> None:
    """Drop the oldest shards. The window moves on, so those are the ones that training has left behind."""
    budget = float(os.environ.get("BEIT_ADAPT_SHARD_CACHE_GB", DEFAULT_CACHE_GB)) * 1e9
    with FileLock(cache / "pruning.lock"):
        stamps = sorted((file_stamp(path) for path in cache.glob("[!.]*.tar")), key=lambda stamp: -stamp[2])
        for (name, _, _), kept in zip(stamps, accumulate(size for _, size, _ in stamps), strict=True):
            if kept > budget:
                with suppress(Timeout), FileLock(Path(name).with_suffix(".lock"), timeout=0):
                    Path(name).unlink()


def open_images(address: str, split: str = "train") -> ImageSet:
    """Shards or an image folder. `split` chooses where the address holds both a training and a validation set."""
    if is_url(address):
        return RemoteShards(address, split)
    path = Path(address)
    if path.is_file():
        if path.suffix != ".tar":
            raise UserError(f"{path} is a file. Give a folder of images or of .tar shards.")
        return LocalShards(path.parent, [path.name], split, use_info=False)
    path = split_folder(path, split)
    entries = sorted(entry.name for entry in os.scandir(path) if not is_clutter(entry.name))
    tars = [name for name in entries if name.endswith(".tar")]
    return LocalShards(path, tars, split) if tars or INFO_FILE in entries else FolderImages(path)
