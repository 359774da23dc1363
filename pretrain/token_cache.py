"""Token caches: a set number of views of each image, each stored with its crop, its colours and its tokens."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.data.image_sets import ImageSet
from beit_adapt.errors import DamagedImage, UserError
from beit_adapt.files import read_json, require_version
from beit_adapt.models.folder import weights_digest
from beit_adapt.models.windows import Box, size_of
from pretrain.settings import PretrainSettings
from pretrain.tokenizer import Tokenizer
from pretrain.views import View

FORMAT_VERSION = 1
MANIFEST_FILE = "tokens.json"
THUMBNAIL = 4
THUMBNAIL_TOLERANCE = 2  # JPEG decoders and resizers round differently


def record_type(side: int) -> np.dtype:
    """A box of no height marks an image that could not be read."""
    view = [("box", "<i4", 4), ("mirrored", "?"), ("changes", "<f4", (3, 3))]
    return np.dtype([*view, ("thumbnail", "u1", (3, THUMBNAIL, THUMBNAIL)), ("tokens", "<u2", side * side)])


def thumbnail(image: Tensor) -> Tensor:
    """Shows whether a view still looks as it did when it was tokenised."""
    return F.adaptive_avg_pool2d(image.float(), THUMBNAIL).round()


def part_path(folder: Path, first_image: int) -> Path:
    return folder / f"part-{first_image:010d}.npy"


def made_for(settings: PretrainSettings, images: ImageSet, tokenizer: Tokenizer, side: int) -> dict[str, Any]:
    """All that a cache's tokens depend on, by the flag that sets it."""
    return {
        "data": images.identity,
        "tokenizer": weights_digest(tokenizer.encoder),
        "size": settings.size,
        "backbone": f"{side} patches a side",
        "min_crop_scale": settings.min_crop_scale,
        "jitter": settings.jitter,
    }


def read_manifest(folder: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    if not (folder / MANIFEST_FILE).is_file():
        raise UserError(f"{folder} is not a token cache: it has no {MANIFEST_FILE}. Make one with `beit-adapt tokens`.")
    manifest = read_json(folder / MANIFEST_FILE)
    require_version(manifest["format_version"], FORMAT_VERSION, folder)
    if differing := [f"--{name}" for name, value in wanted.items() if manifest[name] != value]:
        raise UserError(f"The token cache {folder} was made for another {', '.join(differing)}. Make a new one.")
    return manifest


class TokenCache:
    def __init__(self, folder: Path, wanted: dict[str, Any], images: ImageSet) -> None:
        self.folder, self.images, self.manifest = folder, images, read_manifest(folder, wanted)
        self.views, self.size, self.part_length = (self.manifest[key] for key in ("views", "size", "images_per_part"))
        for first in range(0, len(images), self.part_length):
            self._part(first)

    def _part(self, first: int) -> np.ndarray:
        path = part_path(self.folder, first)
        try:
            return np.load(path, mmap_mode="r")
        except (FileNotFoundError, ValueError, EOFError):
            remedy = "Delete it and run" if path.exists() else "Run"
            raise UserError(
                f"{path} is missing or cut short. {remedy} the `beit-adapt tokens` command again."
            ) from None

    def _outdated(self, index: int, how: str) -> str:
        part = part_path(self.folder, index - index % self.part_length)
        return f"{self.images.name(index)} {how} {part} was made. Delete that part and run `beit-adapt tokens` again."

    def sample(self, index: int, epoch: int) -> dict[str, Tensor]:
        """Epochs take the views in turn."""
        image, row = self.images.pixels(index), index % self.part_length
        record = self._part(index - row)[row, epoch % self.views]
        box = Box(*record["box"].tolist())
        if not box.height:
            raise DamagedImage(self._outdated(index, "could not be read when"))
        view = View(box, bool(record["mirrored"]), torch.tensor(record["changes"]))
        sample = view.render(image, self.size) if size_of(box.cut(image)) == box[2:] else {}
        if not sample or np.abs(thumbnail(sample["image"]).numpy() - record["thumbnail"]).max() > THUMBNAIL_TOLERANCE:
            raise UserError(self._outdated(index, "has changed since"))
        return sample | {"tokens": torch.from_numpy(record["tokens"].astype(np.int64))}
