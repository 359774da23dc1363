"""`beit-adapt tokens`: writes a token cache. Ranks share its parts, and the same command continues a stopped one."""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from more_itertools import flatten, sliced
from torch import Tensor

from beit_adapt import ranks
from beit_adapt.console import Progress, say, warn
from beit_adapt.data.addresses import open_images
from beit_adapt.data.image_sets import ImageSet
from beit_adapt.data.loader import Batch, collate, load_each, to_device
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.errors import DamagedImage, UserError, or_damage
from beit_adapt.hardware import inferring, pick_device, pick_dtype, pick_workers
from beit_adapt.models.loading import open_weights
from beit_adapt.models.transfer import vit_at_size
from beit_adapt.publishing import published, require_empty, write_json
from pretrain import token_cache
from pretrain.settings import TOKEN_PIXELS, TokenCacheSettings
from pretrain.tokenizer import Tokenizer
from pretrain.tokenizer_files import open_tokenizer
from pretrain.views import View, recoloured

MAX_VOCABULARY = 1 << 16
# A stop loses the part that is being written, so parts are as small as these allow.
MAX_PARTS, MIN_VIEWS_PER_PART = 1000, 256


class CacheWriter:
    def __init__(self, settings: TokenCacheSettings, images: ImageSet, tokenizer: Tokenizer, side: int) -> None:
        self.settings, self.images, self.tokenizer, self.side = settings, images, tokenizer, side

    def _views(self, index: int) -> list[dict[str, Tensor]]:
        if isinstance(image := or_damage(self.images.pixels, index), DamagedImage):
            warn(f"Left out: {image}")
            return []
        seed_all(self.settings.train.seed, Stream.SAMPLE, index)
        samples = []
        for number in range(self.settings.views):
            view = View.draw(image, self.settings)
            sample = view.render(image, self.settings.size, self.side * TOKEN_PIXELS)
            place = {"index": index, "number": number, "box": view.box, "mirrored": view.mirrored}
            sample |= {name: torch.tensor(value) for name, value in place.items()}
            samples.append(sample | {"thumbnail": token_cache.thumbnail(sample["image"])})
        return samples

    def _batch(self, indices: range) -> Batch:
        samples = [sample for index in indices for sample in self._views(index)]
        return collate(samples) if samples else {}

    def _fill(self, records: np.ndarray, first: int, batch: Batch, device: torch.device) -> None:
        small_images = recoloured(to_device(batch, device))[1].split(self.settings.train.micro_batch_size)
        batch["tokens"] = torch.cat([self.tokenizer(some) for some in small_images]).cpu()
        for name in records.dtype.names or ():
            records[name][batch["index"].numpy() - first, batch["number"].numpy()] = batch[name].numpy()

    def write(self, parts: Sequence[range], device: torch.device, progress: Progress) -> None:
        train, views = self.settings.train, self.settings.views
        groups = [list(sliced(part, max(1, train.micro_batch_size // views))) for part in parts]
        workers = pick_workers(train.workers, device)
        with closing(load_each(self._batch, list(flatten(groups)), workers, pin=device.type == "cuda")) as batches:
            for part, its_groups in zip(parts, groups, strict=True):
                records = np.zeros((len(part), views), token_cache.record_type(self.side))
                for group in its_groups:
                    if batch := next(batches):
                        self._fill(records, part.start, batch, device)
                    progress.advance(len(group))
                with published(token_cache.part_path(self.settings.out, part.start)) as draft:
                    np.save(draft, records)


def _claim(settings: TokenCacheSettings, wanted: dict[str, object], images: int) -> int:
    """Returns the number of images in a part."""
    if (settings.out / token_cache.MANIFEST_FILE).exists():
        return token_cache.read_manifest(settings.out, wanted)["images_per_part"]
    require_empty(settings.out)
    length = math.ceil(max(images / MAX_PARTS, MIN_VIEWS_PER_PART / settings.views))
    if not settings.dry_run:
        manifest = {"format_version": token_cache.FORMAT_VERSION, **wanted, "images_per_part": length}
        write_json(settings.out / token_cache.MANIFEST_FILE, manifest)
    return length


def run(settings: TokenCacheSettings) -> None:
    ranks.join(device := pick_device())
    images, tokenizer = open_images(settings.data), open_tokenizer(settings.tokenizer)
    if tokenizer.config.vocab_size > MAX_VOCABULARY:
        raise UserError(f"--tokenizer: a cache holds vocabularies of up to {MAX_VOCABULARY:,} tokens.")
    side = vit_at_size(open_weights(settings.backbone).config, settings.size, "--size").grid[0]
    size = len(images) * settings.views * token_cache.record_type(side).itemsize
    say(f"{settings.views} views of {len(images):,} images take {size / 1e9:.3g} GB.")
    wanted = token_cache.made_for(settings, images, tokenizer, side)
    wanted |= {"views": settings.views, "train.seed": settings.train.seed}
    length = ranks.from_first(lambda: _claim(settings, wanted, len(images)))
    if settings.dry_run:
        return

    parts = sliced(range(len(images)), length)
    missing = ranks.from_first(lambda: [p for p in parts if not token_cache.part_path(settings.out, p.start).exists()])
    mine = ranks.share_of(missing)
    tokenizer.fix_encoder(device, pick_dtype(settings.train.precision, device))
    writer = CacheWriter(settings, images, tokenizer, side)
    with (
        inferring(tokenizer, settings.train.precision, "--train.micro_batch_size"),
        Progress("Tokenising", sum(map(len, mine))) as progress,
    ):
        writer.write(mine, device, progress)
    ranks.gathered(None)  # so that no rank says it is done before all are
    say(f"The cache is in {settings.out}. Pass it to `pretrain` as --tokens.")
