"""Shards behind a URL."""

import json
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from beit_adapt.data.shards import INFO_FILE, Shards, pick_split
from beit_adapt.data.tar_index import index_tar
from beit_adapt.errors import UserError
from beit_adapt.files import cache_folder, digest, file_stamp, published

DEFAULT_CACHE_GB = 200
RETRY_PAUSES = (0, 1, 5, 30, 120, 300)  # seconds
CURL_FAULTS = {
    "6": "its host is not known",
    "7": "its host takes no connection on that port",
    "18": "the connection broke",
    "22": "the server has no such file, or refuses it",
    "28": "the server did not answer in time",
    "60": "the server's certificate is not trusted",
}


def _in_words(error: Exception) -> str:
    """webdataset's message is the command as Python prints it, and its exit status."""
    if not (status := re.search(r": exit (\d+) \(read\)", str(error))):
        return str(error)
    faults = CURL_FAULTS if str(error).startswith("((['curl'") else {}
    return faults.get(status[1], f"the download ended with status {status[1]}")


class RemoteShards(Shards):
    """Each shard is streamed into a bounded cache when training first reaches it."""

    def __init__(self, url: str, split: str) -> None:
        self.url = url if "{}" in url else url.rstrip("/") + "/{}"
        try:
            with self._stream(INFO_FILE) as stream:
                info = json.loads(stream.read())
            listed = pick_split(info, split, url)
        except (OSError, ValueError, KeyError) as error:
            cause = _in_words(error)
            raise UserError(f"{url} did not serve a valid {INFO_FILE}, which lists the shards: {cause}") from None
        # The names come from the server, and end up in the user's `pipe:` command.
        if odd := [name for name in listed["filenames"] if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII)]:
            raise UserError(f"{INFO_FILE} lists {odd[0]!r}. Shard names hold only letters, digits, '.', '_' and '-'.")
        super().__init__(url, listed["filenames"], listed["shard_lengths"])
        self.describe(info, 0, listed.get("shard_checksums"))

    def _stream(self, name: str) -> Any:
        from webdataset import gopen  # slow to import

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
                cause = _in_words(error)
                print(f"A try to fetch {name} failed: {cause}", file=sys.stderr)  # from any rank's loader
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

    def require_readable(self) -> None:
        """Left to the first evaluation, or every node would fetch the whole set before it trains."""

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
