"""`beit-adapt pretrain`: the second term of the paper's Eq. 1, masked-image modelling."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.data.loader import Batch
from beit_adapt.data.masking import BlockMasker
from beit_adapt.digests import digest
from beit_adapt.errors import require_finite
from beit_adapt.hardware import pick_dtype
from beit_adapt.models.architectures import TokenHeadConfig
from beit_adapt.models.networks import as_float
from beit_adapt.models.transfer import open_backbone, transfer, vit_at_size
from beit_adapt.training.start import train
from beit_adapt.training.task import Pass, Results
from pretrain.filling_in import save_filling_in
from pretrain.settings import TOKEN_PIXELS, PretrainSettings
from pretrain.token_cache import TokenCache, made_for
from pretrain.tokenizer_files import is_trained_here, open_tokenizer
from pretrain.unlabelled_task import UnlabelledTask
from pretrain.views import View, recoloured

MAX_COMMONEST_SHARE = 0.9


class PretrainTask(UnlabelledTask):
    replayable = True

    def __init__(self, settings: PretrainSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.settings = settings
        start = open_backbone(settings.backbone)
        shape = replace(vit_at_size(start.config, settings.size, "--size"), mask_token=True, final_norm=True)
        self.side = shape.grid[0]
        self.masker = BlockMasker(shape.grid, settings.mask.count(self.side**2), settings.mask.min_block)

        self.tokenizer = open_tokenizer(settings.tokenizer)
        wanted = made_for(settings, self.images, self.tokenizer, self.side)
        self.cache = None if settings.tokens is None else TokenCache(settings.tokens, wanted, self.images)
        self.data_identity = digest([wanted["data"], wanted["tokenizer"], self.cache and self.cache.manifest])
        self.tokenizer.fix_encoder(device, pick_dtype(settings.train.precision, device))
        own = wanted["tokenizer"] if is_trained_here(settings.tokenizer) else None
        head = TokenHeadConfig(self.tokenizer.config.vocab_size, own)
        config = replace(start.config, architecture=shape, image_size=(settings.size,) * 2, head=head, class_names=())
        self.model = transfer(start, config, settings.drop_path)

    def views(self, image: Tensor) -> dict[str, Any]:
        """The tokenizer's view is sized to give one token for each patch."""
        view = View.draw(image, self.settings)
        return view.render(image, self.settings.size, self.side * TOKEN_PIXELS) | {"positions": self.masker()}

    def sample(self, position: int) -> dict[str, Any]:
        if self.cache is None:
            return super().sample(position)
        return self.cache.sample(self.order[position], position // self.samples) | {"positions": self.masker()}

    def _predict(self, batch: Batch, images: Tensor, small_images: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits (masked, vocabulary) and the true tokens (masked,)."""
        positions = batch["positions"]
        tokens = (
            batch["tokens"].gather(1, positions) if small_images is None else self.tokenizer(small_images, positions)
        )
        return self.model(images, positions).flatten(0, 1), tokens.flatten()

    def passes(self, batch: Batch, step: int) -> Iterator[Pass]:
        logits, tokens = self._predict(batch, *recoloured(batch))
        hits = logits.detach().max(1).indices == tokens  # on a CPU, argmax takes six times as long
        uses = tokens.new_zeros(logits.shape[1]).index_add_(0, tokens, torch.ones_like(tokens))  # bincount would wait
        terms = {"train_acc": 100 * hits.float().mean(), "commonest_token_share": uses.max() / len(tokens)}
        yield Pass(F.cross_entropy(logits, tokens), terms)

    def review(self, terms: dict[str, Any]) -> dict[str, Any]:
        self.warn_of_few_tokens(terms["commonest_token_share"] > MAX_COMMONEST_SHARE)
        return terms

    def evaluate(self) -> Results:
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        uses = torch.zeros(self.tokenizer.config.vocab_size, dtype=torch.int64, device=self.device)
        for batch in self.fixed_batches():
            logits, tokens = self._predict(batch, batch["image"], as_float(batch["small_image"]))
            sums += torch.stack([(logits.argmax(1) == tokens).sum(), F.cross_entropy(logits, tokens, reduction="sum")])
            uses += tokens.bincount(minlength=len(uses))
        count = int(ranks.total(uses).sum())
        accuracy, loss = (ranks.total(sums) / count).tolist()
        require_finite(math.isfinite(loss))
        return {
            "split": self.split,
            "acc": 100 * accuracy,
            "commonest_token_acc": 100 * int(uses.max()) / count,
            "val_loss": loss,
        }

    def draw(self, folder: Path, step: int) -> None:
        save_filling_in(folder / "filling_in.png", self.model, self.tokenizer, self.pictured_batch())

    def show(self, results: Results) -> None:
        if self.tokenizer.decoder is None:
            say("With decoder.pkl beside the encoder, the report would also show the model's filling-in.")


def run(settings: PretrainSettings) -> None:
    train(settings, PretrainTask)
