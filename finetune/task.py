"""`beit-adapt finetune`: classification at a low and then a high resolution, in one run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import Mixup, create_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.data.addresses import is_trained_on, open_images
from beit_adapt.data.loader import Batch
from beit_adapt.errors import UserError, some
from beit_adapt.models.architectures import ClassHeadConfig, ModelConfig
from beit_adapt.models.folder import Weights
from beit_adapt.models.networks import as_float
from beit_adapt.models.transfer import open_backbone, transfer, vit_at_size, with_own_tables
from beit_adapt.training.start import train
from beit_adapt.training.task import Pass, Phase, Results, Task
from finetune.balancing import balanced_order
from finetune.settings import FinetuneSettings
from finetune.unknown_class import make_meshes
from finetune.validation import validate


class FinetuneTask(Task):
    replayable = True
    scores_itself = False

    def __init__(self, settings: FinetuneSettings, device: torch.device) -> None:
        super().__init__(settings.train, device)
        self.settings, augment = settings, settings.augment
        self.images = open_images(settings.data)
        self.images.require_labels()
        self.known = len(self.images.class_names)
        if self.known < 2:
            raise UserError(f"--data: {settings.data} has only the class '{self.images.class_names[0]}'.")
        say(f"{self.known:,} classes: {some(self.images.class_names)}.")
        self.samples, self.data_identity = len(self.images), self.images.identity
        seed = settings.train.seed
        self.order = balanced_order(self.images, seed) if settings.balance_classes else self.images.order(seed)
        if (draws := self.steps * self.train.batch_size) < self.samples:
            say(f"This run draws only {draws:,} of the {self.samples:,} images. It may need more --train.steps.")
        self.val = None if settings.val is None else open_images(settings.val, "validation")
        if self.val is not None:
            self.scores_itself = is_trained_on(self.val, self.images)
            self.val.label_map(self.images.class_names)
            self.val.require_readable()

        start = open_backbone(settings.backbone, settings.architecture)
        if settings.second_size is not None:
            vit_at_size(start.config, settings.second_size, "--high_resolution.size")
        self.model = transfer(start, self._config(start.config, settings.size, settings.crop_ratio), settings.drop_path)

        self.erase = RandomErasing(augment.erasing, mode="pixel", device=device)
        mixes = augment.mixup or augment.cutmix
        self.mixup = Mixup(augment.mixup, augment.cutmix, label_smoothing=0, num_classes=self.known) if mixes else None

    @property
    def steps(self) -> int:
        return self.settings.train.total_steps(self.samples, self.known)

    def _config(self, start: ModelConfig, size: int, crop_ratio: float | None) -> ModelConfig:
        settings = self.settings
        shape = with_own_tables(vit_at_size(start, size, "--size"))
        return replace(
            start,
            architecture=replace(shape, mask_token=False, final_norm=settings.pooling == "token"),
            image_size=(size, size),
            head=ClassHeadConfig(settings.pooling, settings.unknown.share > 0, crop_ratio),
            class_names=self.images.class_names,
        )

    def phases(self) -> list[Phase]:
        high = self.settings.high_resolution
        if self.settings.second_size is None:
            return super().phases()
        switch = self.steps - max(1, round(high.share * self.steps))
        layer_decay = self.train.layer_decay and high.layer_decay  # a frozen backbone stays frozen
        changed = replace(self.train, lr=high.lr, layer_decay=layer_decay, weight_decay=high.weight_decay)
        phases = [Phase(0, switch, self.train), Phase(switch, self.steps, changed, "--high_resolution.lr")]
        return [phase for phase in phases if phase.start < phase.stop]

    def begin(self, phase: Phase) -> None:
        high, augment = self.settings.high_resolution, self.settings.augment
        if high.size is not None and phase.train is not self.train:
            low = Weights(self.model.config, self.model.cpu().state_dict())
            crop_ratio = None if self.settings.crop_ratio is None else high.crop_ratio
            self.model = transfer(low, self._config(low.config, high.size, crop_ratio), self.settings.drop_path)
        self.transform = create_transform(
            self.model.config.image_size,
            is_training=True,
            scale=(augment.min_crop_scale, 1.0),
            hflip=0.5 * augment.mirror,
            color_jitter=None,
            auto_augment=f"rand-m{augment.rand_augment}-mstd0.5-inc1" if augment.rand_augment else None,
            interpolation="bicubic",
            mean=self.model.config.mean,
            normalize=False,
        )

    def sample(self, position: int) -> dict[str, Any]:
        image = self.images.image(index := self.order[position])
        if self.settings.crop_ratio is None:
            image = image.resize((max(min(image.size), self.model.config.image_size[0]),) * 2)
        return {"image": self.transform(image), "label": self.images.label(index)}

    def _mixed(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised inputs, and their targets over the known classes."""
        inputs = self.erase(self.model.normalize(images))
        inputs, targets = self.mixup(inputs, labels) if self.mixup else (inputs, F.one_hot(labels, self.known))
        smoothing = self.settings.augment.smoothing
        return inputs, targets * (1 - smoothing) + smoothing / self.known

    def augment(self, batch: Batch, step: int) -> Batch:
        images, unknown = as_float(batch["image"]), self.settings.unknown
        inputs, targets = self._mixed(images, batch["label"])
        if unknown.share:
            # Meshes join after Mixup and smoothing, so a blend of two known images is never partly unknown.
            meshes = make_meshes(images, max(1, round(unknown.share * len(images))), unknown)
            inputs = torch.cat([inputs, self.model.normalize(meshes)])
            targets = torch.block_diag(targets, targets.new_ones(len(meshes), 1))
        return {"inputs": inputs, "targets": targets}

    def passes(self, batch: Batch, step: int) -> Iterator[Pass]:
        logits = self.model.head(self.model.embed(batch["inputs"]))
        yield Pass(F.cross_entropy(logits.float(), batch["targets"]), {})

    def evaluate(self) -> Results:
        results = {} if self.val is None else validate(self.model, self.val, self.settings)
        return results | {"split": "training images"} if self.scores_itself else results


def run(settings: FinetuneSettings) -> None:
    train(settings, FinetuneTask)
