"""Where each sample lies in a webdataset tar. Only images and class numbers are read; nothing is unpickled."""

import tarfile
from pathlib import Path

import numpy as np

from beit_adapt.cache import cached_arrays
from beit_adapt.data.image_sets import NO_LABEL
from beit_adapt.data.images import MAX_IMAGE_BYTES, SUFFIXES, is_clutter
from beit_adapt.digests import file_stamp
from beit_adapt.errors import UserError

CACHE_VERSION = 1
MAX_MEMBERS = 5_000_000
MAX_CLASSES = 1_000_000
END_MARK = bytes(2 * tarfile.BLOCKSIZE)


def _read_class(text: bytes, where: str) -> int:
    if not (text.strip().isdigit() or text.strip() == b"-1") or int(text) >= MAX_CLASSES:
        raise UserError(f"{where} should hold a class number below {MAX_CLASSES:,}, but holds {text!r}.")
    return int(text)


def _scan(path: Path, name: str) -> np.ndarray:
    images: dict[str, tuple[int, int]] = {}
    labels: dict[str, int] = {}
    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for count, member in enumerate(archive):
            if count >= MAX_MEMBERS or member.size > MAX_IMAGE_BYTES:
                raise UserError(f"{name} is over the limit of {MAX_MEMBERS:,} members of {MAX_IMAGE_BYTES >> 20} MiB.")
            folder, _, base = member.name.rpartition("/")
            if not member.isfile() or is_clutter(base):
                continue
            key = f"{folder}/{base.partition('.')[0]}"  # a key ends at the first dot
            if base.lower().endswith(SUFFIXES):
                if key in images:
                    raise UserError(
                        f"{name} has two images for the key '{key.lstrip('/')}'. A key ends at the first dot."
                    )
                images[key] = member.offset_data, member.size
            elif base.endswith(".cls"):
                file.seek(member.offset_data)
                labels[key] = _read_class(file.read(min(member.size, 32)), f"{member.name} in {name}")
        # tarfile takes the end of the file for the end of the archive, and would hide a cut.
        file.seek(archive.offset)
        if file.read(len(END_MARK)) != END_MARK:
            raise tarfile.ReadError("the archive has no end mark")
    if orphans := labels.keys() - images.keys():
        raise UserError(f"{name} has a class but no image for '{min(orphans).lstrip('/')}'.")
    rows = [(*place, labels.get(key, NO_LABEL)) for key, place in images.items()]
    return np.array(rows, dtype=np.int64).reshape(-1, 3)


def index_tar(path: Path, name: str) -> np.ndarray:
    """One row (offset, size, label) a sample. Scanned once, then cached."""
    try:
        key = CACHE_VERSION, file_stamp(path)
        return cached_arrays("shard-index", key, lambda: {"rows": _scan(path, name)})["rows"]
    except tarfile.TarError as error:
        raise UserError(f"{name} is cut short, or is not an uncompressed tar ({error}). Copy it again.") from None
