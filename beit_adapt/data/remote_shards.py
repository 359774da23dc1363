"""Shards behind a URL."""

import io
import json
import os
import re
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from beit_adapt import ranks
from beit_adapt.cache import cache_folder
from beit_adapt.console import duration, warn
from beit_adapt.data.downloading import download
from beit_adapt.data.order import SHARD_WINDOW, SampleOrder
from beit_adapt.data.shards import INFO_FILE, Shards, pick_split
from beit_adapt.data.tar_index import index_tar
from beit_adapt.digests import checksum, digest, file_stamp
from beit_adapt.errors import UserError
from beit_adapt.publishing import published

CACHE_VARIABLE, DEFAULT_CACHE_GB = "BEIT_ADAPT_SHARD_CACHE_GB", 200
RETRY_PAUSES = (0, 1, 5, 30, 120, 300)  # seconds
# A node's loaders take turns at a shard. This wait and then the tries must end before the other ranks stop waiting.
TURN_SECONDS = ranks.TIMEOUT.total_seconds() / 2


class RemoteShards(Shards):
    """Each shard is streamed into a bounded cache when training first reaches it."""

    def __init__(self, url: str, split: str) -> None:
        self.url = url if "{}" in url else url.rstrip("/") + "/{}"
        try:
            self._download(INFO_FILE, content := io.BytesIO())
            info = json.loads(content.getvalue())
            listed = pick_split(info, split, url)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{url} did not serve a valid {INFO_FILE}, which lists the shards: {error}") from None
        # The names come from the server, and end up in the user's `pipe:` command.
        if odd := [name for name in listed["filenames"] if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII)]:
            raise UserError(f"{INFO_FILE} lists {odd[0]!r}. Shard names hold only letters, digits, '.', '_' and '-'.")
        super().__init__(url, listed["filenames"], listed["shard_lengths"])
        self.checksums, self.sizes = listed.get("shard_checksums"), listed.get("shard_bytes", ())
        self.describe(info, 0, self.checksums)

    def _download(self, name: str, file: BinaryIO) -> None:
        download(self.url.replace("{}", name), file)

    def _fetch(self, shard: int, path: Path) -> None:
        """A run of days meets network faults, so it waits them out."""
        name = self.names[shard]
        for pause in RETRY_PAUSES:
            time.sleep(pause)
            try:
                with published(path, by_any_node=True) as draft:
                    with draft.open("wb") as file:
                        self._download(name, file)
                    if self.checksums and checksum(draft) != self.checksums[shard]:
                        raise UserError(f"its checksum is not the one in {INFO_FILE}")
                    self.keep_index(shard, index_tar(draft, name))  # so that a broken download is not kept
                return
            except (OSError, UserError) as error:
                cause = str(error)
                warn(f"A try to fetch {name} failed: {cause}")
        raise UserError(f"{name} could not be fetched from {self.address} in {len(RETRY_PAUSES)} tries: {cause}")

    def open_shard(self, shard: int) -> BinaryIO:
        name, cache = self.names[shard], cache_folder("shards")
        path = cache / f"{digest([self.url, self.identity, name])}.tar"
        if shard in self.indexes:
            with suppress(FileNotFoundError):  # a lock for every sample would be slow on a shared disk
                return path.open("rb", buffering=0)
        try:
            turn = FileLock(path.with_suffix(".lock")).acquire(TURN_SECONDS)
        except Timeout:
            raise UserError(f"{name} has not come from {self.address} in {duration(TURN_SECONDS)}.") from None
        with turn:
            if not path.exists():
                _make_room(cache)
                self._fetch(shard, path)
            elif shard not in self.indexes:
                self.keep_index(shard, index_tar(path, name))
            return path.open("rb", buffering=0)

    def order(self, seed: int) -> SampleOrder:
        """With less room than the window needs, nearly every sample would fetch a whole shard."""
        window = sum(self.sizes) * min(1, SHARD_WINDOW / len(self.names))
        if len(self.names) > 1 and window > _cache_bytes():
            raise UserError(
                f"Training reads {window / 1e9:.3g} GB of the shards in {self.address} at a time, which is more than "
                f"the cache holds. Raise ${CACHE_VARIABLE}, or download the shards and give that folder."
            )
        return super().order(seed)

    def needs_whole_shuffle(self, mixed: bool | None) -> bool:
        if mixed is False:
            raise UserError(
                f"The shards in {self.address} are sorted by class, so batches from a stream would hold few classes. "
                "Download them, and give that folder."
            )
        return False

    def require_readable(self) -> None:
        """Left to the first evaluation, or every node would fetch the whole set before it trains."""

    def stamps(self) -> list[object]:
        return [self.url, self.identity]


def _cache_bytes() -> float:
    try:
        return float(os.environ.get(CACHE_VARIABLE) or DEFAULT_CACHE_GB) * 1e9
    except ValueError:
        raise UserError(f"${CACHE_VARIABLE} must be a plain number of gigabytes.") from None


def _make_room(cache: Path) -> None:
    """Drop the oldest shards. The window moves on, so those are the ones that training has left behind."""
    budget = _cache_bytes()
    with FileLock(cache / "pruning.lock"):
        stamps = sorted((file_stamp(path) for path in cache.glob("[!.]*.tar")), key=lambda stamp: -stamp[2])
        for (name, _, _), kept in zip(stamps, accumulate(size for _, size, _ in stamps), strict=True):
            if kept > budget:
                with suppress(Timeout), FileLock(Path(name).with_suffix(".lock"), timeout=0):
                    Path(name).unlink()
