"""`beit-adapt pretrain`: the second term of the paper's Eq. 1, masked-image modelling."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from beit_adapt import ranks
from beit_adapt.data.colour import jitter
from beit_adapt.data.loader import Batch
from beit_adapt.data.masking import BlockMasker
from beit_adapt.files import digest
from beit_adapt.models.architectures import TokenHeadConfig
from beit_adapt.models.folder import weights_digest
from beit_adapt.models.networks import as_float
from beit_adapt.models.transfer import open_backbone, transfer, vit_at_size
from beit_adapt.training.start import train
from beit_adapt.training.task import Pass, Results
from pretrain.filling_in import save_filling_in
from pretrain.settings import TOKEN_PIXELS, PretrainSettings
from pretrain.tokenizer_files import open_tokenizer
from pretrain.unlabelled_task import UnlabelledTask
from pretrain.views import model_view, random_crop, tokenizer_view


class PretrainTask(UnlabelledTask):
    def __init__(self, settings: PretrainSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.settings = settings
        start = open_backbone(settings.backbone)
        shape = replace(vit_at_size(start.config, settings.size, "--size"), mask_token=True, final_norm=True)
        self.side = shape.grid[0]
        self.masker = BlockMasker(shape.grid, settings.mask.count(self.side**2), settings.mask.min_block)

        self.tokenizer = open_tokenizer(settings.tokenizer)
        self.data_identity = digest([self.data_identity, weights_digest(self.tokenizer.encoder)])
        self.tokenizer.encoder.to(device).to(memory_format=torch.channels_last)
        head = TokenHeadConfig(self.tokenizer.config.vocab_size)
        config = replace(start.config, architecture=shape, image_size=(settings.size,) * 2, head=head, class_names=())
        self.model = transfer(start, config, settings.drop_path)

    def views(self, image: Image.Image) -> dict[str, Any]:
        """The tokenizer's view is sized to give one token for each patch."""
        crop = random_crop(image, self.settings.min_crop_scale)
        return {
            "image": model_view(crop, self.settings.size),
            "small_image": tokenizer_view(crop, self.side * TOKEN_PIXELS),
            "positions": self.masker(),
        }

    def _predict(self, batch: Batch, jitter_strength: float) -> tuple[Tensor, Tensor]:
        """Logits (masked, vocabulary) and the true tokens (masked,)."""
        images, small_images = jitter([as_float(batch["image"]), as_float(batch["small_image"])], jitter_strength)
        tokens = self.tokenizer(small_images, batch["positions"])
        return self.model(images, batch["positions"]).flatten(0, 1), tokens.flatten()

    def passes(self, batch: Batch, step: int) -> Iterator[Pass]:
        logits, tokens = self._predict(batch, self.settings.jitter)
        yield Pass(F.cross_entropy(logits, tokens), {"train_acc": 100 * (logits.argmax(1) == tokens).float().mean()})

    def evaluate(self) -> Results:
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        uses = torch.zeros(self.tokenizer.config.vocab_size, dtype=torch.int64, device=self.device)
        for batch in self.fixed_batches():
            logits, tokens = self._predict(batch, 0.0)
            sums += torch.stack([(logits.argmax(1) == tokens).sum(), F.cross_entropy(logits, tokens, reduction="sum")])
            uses += tokens.bincount(minlength=len(uses))
        count = int(ranks.total(uses).sum())
        accuracy, loss = (ranks.total(sums) / count).tolist()
        return {
            "split": self.split,
            "acc": 100 * accuracy,
            "commonest_token_acc": 100 * int(uses.max()) / count,
            "val_loss": loss,
        }

    def finish(self, folder: Path, results: Results) -> None:
        save_filling_in(folder / "filling_in.png", self.model, self.tokenizer, self.pictured_batch())


def run(settings: PretrainSettings) -> None:
    train(settings, PretrainTask)
