"""Reading webdataset shards by index."""

import os
import zlib
from abc import abstractmethod
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from beit_adapt import ranks
from beit_adapt.console import say, track
from beit_adapt.data.class_sets import imagenet_wnids
from beit_adapt.data.image_sets import NO_LABEL, ImageSet, numbered
from beit_adapt.data.order import SHARD_WINDOW, SampleOrder, are_mixed, evenly_spaced
from beit_adapt.data.splits import in_split, kind_of
from beit_adapt.data.tar_index import index_tar
from beit_adapt.digests import digest, file_stamp
from beit_adapt.errors import UserError, some
from beit_adapt.files import read_json, require_version

FORMAT_VERSION = 1
INFO_FILE = "_info.json"
SHARDS_COMPARED = 4


def pick_split(info: dict[str, Any], split: str, address: str) -> dict[str, Any]:
    require_version(info.get("format_version", FORMAT_VERSION), FORMAT_VERSION, address)
    splits = info["splits"]
    if len(splits) == 1:
        return next(iter(splits.values()))
    if split not in splits and (kind := kind_of(split)):
        alike = [name for name in splits if kind_of(name) == kind]
        split = next(iter(alike or in_split(splits, split)), split)
    if split not in splits:
        raise UserError(f"{address} has no '{split}' split, only {', '.join(splits)}.")
    return splits[split]


class Shards(ImageSet):
    """Any sample is one read away, so a run's order can depend on its seed alone."""

    layout = "webdataset shards"

    def __init__(self, address: str, names: list[str], lengths: list[int]) -> None:
        self.address, self.names, self.shard_lengths = address, names, lengths
        self.starts = [0, *accumulate(lengths)]
        self.indexes: dict[int, np.ndarray] = {}
        if not self.starts[-1]:
            raise UserError(f"The shards in {address} hold no images.")

    def __len__(self) -> int:
        return self.starts[-1]

    @abstractmethod
    def open_shard(self, shard: int) -> BinaryIO:
        """The shard's file, with its entry in `indexes` filled."""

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

    def source(self, index: int) -> bytes:
        shard, sample = self._locate(index)
        with self.open_shard(shard) as file:
            offset, size, _ = self.indexes[shard][sample]
            return os.pread(file.fileno(), size, offset)

    def name(self, index: int) -> str:
        shard, sample = self._locate(index)
        return f"Sample {sample} of {self.names[shard]}"

    def label_or_none(self, index: int) -> int:
        shard, sample = self._locate(index)
        return int(self._labels(shard)[sample])

    def _labels(self, shard: int) -> np.ndarray:
        if shard not in self.indexes:
            self.open_shard(shard).close()
        return self.indexes[shard][:, 2]

    def order(self, seed: int) -> SampleOrder:
        """A window of shards stands for the whole set only if their writer shuffled it."""
        if len(self.names) > SHARD_WINDOW and not self.written_here:
            compared = evenly_spaced(range(len(self.names)), SHARDS_COMPARED)
            if self.needs_whole_shuffle(are_mixed([self._labels(shard) for shard in compared])):
                return super().order(seed)
        return SampleOrder(self.shard_lengths, seed)

    @abstractmethod
    def needs_whole_shuffle(self, mixed: bool | None) -> bool:
        """`mixed` is None where there are no classes to tell by."""

    def require_labels(self) -> None:
        if not self.class_names:
            raise UserError(
                f"The shards in {self.address} have no classes. They need .cls members and, behind a URL, a list of "
                f"'class_names' in {INFO_FILE}."
            )
        for shard, rows in self.indexes.items():
            for sample in np.flatnonzero(rows[:, 2] == NO_LABEL)[:1]:
                self.label(self.starts[shard] + int(sample))

    def describe(self, info: dict[str, Any], count: int, contents: object) -> None:
        """Sets the writer, classes and identity. `contents` tells these shards from others of the same lengths."""
        self.written_here = "format_version" in info
        is_imagenet = self.names[0].startswith("imagenet1k-")
        self.class_names = tuple(info.get("class_names") or (imagenet_wnids() if is_imagenet else numbered(count)))
        self.identity = digest([self.names, self.shard_lengths, info.get("class_names"), contents])


class LocalShards(Shards):
    """Every shard is checked before the first sample is read."""

    def __init__(self, folder: Path, tars: list[str], split: str, use_info: bool = True) -> None:
        self.folder = folder
        info = read_json(folder / INFO_FILE) if use_info and (folder / INFO_FILE).exists() else {}
        listed = pick_split(info, split, str(folder)) if info else {}
        names = listed.get("filenames") or _names_in_split(tars, split)
        if missing := [name for name in names if name not in tars]:
            raise UserError(f"{folder} lacks {len(missing)} of the shards in {INFO_FILE}, first {missing[0]}.")
        in_list = {name for entry in info.get("splits", {}).values() for name in entry.get("filenames", ())}
        if in_list and (others := sorted(set(tars) - in_list)):
            say(f"These shards in {folder} are left out, because {INFO_FILE} does not list them: {some(others, 3)}.")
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
        contents = listed.get("shard_checksums") if info else [zlib.crc32(indexes[name].tobytes()) for name in names]
        self.describe(info, 1 + max(int(rows[:, 2].max(initial=NO_LABEL)) for rows in indexes.values()), contents)

    def open_shard(self, shard: int) -> BinaryIO:
        return (self.folder / self.names[shard]).open("rb", buffering=0)

    def needs_whole_shuffle(self, mixed: bool | None) -> bool:
        if not mixed:
            say("These shards may be unshuffled, so samples are drawn from all at once. A network disk may be slower.")
        return not mixed

    def stamps(self) -> list[object]:
        return [file_stamp(self.folder / name) for name in self.names]


def _names_in_split(tars: list[str], split: str) -> list[str]:
    """With no list to go by, file names keep held-out shards out of training, and the reverse."""
    chosen = in_split(tars, split, unnamed_train=True) or tars
    if len(chosen) < len(tars):
        say(f"Taking {len(chosen):,} of {len(tars):,} shards for the {split} split, by their names: {some(chosen, 2)}.")
    return chosen
