"""Settings of fine-tuning. The defaults are the VisDA paper's."""

from dataclasses import dataclass, field
from typing import Literal

from beit_adapt.checks import Count, DataAddress, ModelName, Positive, Share, Weight, Whole
from beit_adapt.errors import UserError
from beit_adapt.training.settings import BackboneRunSettings, TrainSettings

MAX_MAGNITUDE = 10
MIN_STEPS = 100


@dataclass(kw_only=True)
class AugmentSettings:
    """Augmentation. 0 switches each one off, except for the crop."""

    min_crop_scale: Share = 0.08
    """Smallest share of an image's area that a crop covers."""
    mirror: bool = True
    """Half of the crops are mirrored. Switch it off where left and right tell classes apart."""
    rand_augment: Whole = 9
    """RandAugment's magnitude, up to 10."""
    mixup: Weight = 0.8
    """Mixup's alpha."""
    cutmix: Weight = 1.0
    """CutMix's alpha."""
    smoothing: Share = 0.1
    """Label smoothing, over the known classes."""
    erasing: Share = 0.25
    """Share of images that get a rectangle of noise."""


@dataclass(kw_only=True)
class UnknownClassSettings:
    """The paper's synthetic unknown class: meshes of pieces of training images."""

    share: Share = 1 / 32
    """Meshes added to each micro-batch, as a share of its size and at least one. 0 leaves the class out."""
    grid: tuple[Count, Count] = (3, 8)
    """Fewest and most pieces along a side."""
    noise: Share = 0.1
    """Largest standard deviation of the Gaussian noise."""
    jitter: Share = 0.4
    """Strength of the colour jitter."""


@dataclass(kw_only=True)
class HighResolutionSettings:
    """The last phase, with a new optimiser and schedule."""

    size: Count | None = 384
    """Side of the images. null leaves the phase out."""
    share: Share = 0.2
    """Its share of the run's steps."""
    lr: Positive = 2e-5
    """Its peak learning rate, which follows the batch size as train.lr does."""
    layer_decay: Share = 0.85
    """Takes the place of train.layer_decay, unless that freezes the backbone."""
    weight_decay: Weight = 1e-8
    """Takes the place of train.weight_decay."""
    crop_ratio: Share = 1.0
    """Takes the place of crop_ratio, unless that is null."""


@dataclass(kw_only=True)
class ClassifierTrainSettings(TrainSettings):
    """Length, batch, optimiser and upkeep of the run."""

    steps_per_class: Count | None = None
    """In place of train.steps or train.epochs, if set later. It comes to at least 100 steps."""

    def total_steps(self, samples: int, classes: int = 1) -> int:
        by_classes = max(MIN_STEPS, classes * self.steps_per_class) if self.steps_per_class else 0
        return super().total_steps(samples) or by_classes


@dataclass(kw_only=True)
class FinetuneSettings(BackboneRunSettings):
    data: DataAddress
    """Shards, the URL of shards, or a folder with one sub-folder a class."""
    val: DataAddress | None = None
    """Labelled images to evaluate on."""
    backbone: ModelName
    """The ViT to start from."""
    size: Count = 224
    """Side of the images in the first phase."""
    crop_ratio: Share | None = 0.875
    """Share of an image's shorter side that evaluation keeps. null stretches the whole image, in training too."""
    balance_classes: bool = False
    """Repeat the images of small classes, up to 20 times. The papers do not."""
    pooling: Literal["mean", "token"] = "mean"
    """What the head reads: the normalised mean of the patches, or the class token."""
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    unknown: UnknownClassSettings = field(default_factory=UnknownClassSettings)
    high_resolution: HighResolutionSettings = field(default_factory=HighResolutionSettings)
    train: ClassifierTrainSettings = field(
        default_factory=lambda: ClassifierTrainSettings(
            epochs=500, batch_size=1024, micro_batch_size=32, lr=4e-3, min_lr=1e-6, warmup=20 / 400, layer_decay=0.65
        )
    )

    @property
    def second_size(self) -> int | None:
        """None where the run has one phase."""
        return self.high_resolution.size if self.high_resolution.share else None

    def check(self) -> None:
        super().check()
        if (self.augment.mixup or self.augment.cutmix) and self.train.micro_batch_size % 2:
            raise UserError(
                f"--train.micro_batch_size: Mixup pairs images, so it must be even, not {self.train.micro_batch_size}."
            )
        if self.augment.rand_augment > MAX_MAGNITUDE:
            raise UserError(f"--augment.rand_augment: must be up to {MAX_MAGNITUDE}, not {self.augment.rand_augment}.")
        if self.second_size is not None and self.second_size < self.size:
            raise UserError(
                f"--high_resolution.size {self.second_size} would shrink the model from --size {self.size}. "
                "Raise it, or make it null."
            )
        if not 2 <= self.unknown.grid[0] <= self.unknown.grid[1] <= self.size:
            raise UserError(f"--unknown.grid: needs 2 <= fewest <= most <= size, not {list(self.unknown.grid)}.")
        if 0 in (self.crop_ratio, self.high_resolution.crop_ratio):
            raise UserError("--crop_ratio and --high_resolution.crop_ratio must be above 0.")
