"""Settings of the tokenizer's training and of masked-image pretraining. The defaults are the papers'."""

from dataclasses import dataclass, field

from beit_adapt.checks import (
    OPENAI_TOKENIZER,
    Count,
    DataAddress,
    Existing,
    ModelName,
    Positive,
    Share,
    TokenizerName,
    Weight,
)
from beit_adapt.errors import UserError
from beit_adapt.training.settings import RunSettings, TrainSettings

TOKEN_PIXELS = 8
"""The tokenizer gives one token for each square of this side."""


@dataclass(kw_only=True)
class TokenizerSettings(RunSettings):
    data: DataAddress
    """Shards or an image folder."""
    val: DataAddress | None = None
    """Images to evaluate on. Default: some of the training images."""
    width: Count = 256
    """Channels of the first group of blocks: a multiple of 4, at least 64."""
    blocks_per_group: Count = 2
    """Residual blocks at each of the four resolutions."""
    vocab_size: Count = 8192
    """Number of tokens, at least 512."""
    size: Count = 112
    """Side of the training crops, a multiple of 8."""
    min_crop_scale: Share = 0.08
    """Smallest share of an image's area that a crop covers."""
    kl_weight: Weight = 6.6
    """Final weight of the KL term to the uniform prior."""
    usage_weight: Weight = 0.15
    """Weight of a term that spreads each micro-batch over the vocabulary. DALL-E has none."""
    final_temperature: Positive = 1 / 16
    """The Gumbel-softmax temperature falls from 1 to this."""
    train: TrainSettings = field(
        default_factory=lambda: TrainSettings(
            steps=300_000, batch_size=512, micro_batch_size=32, lr=1e-4, min_lr=1.25e-6, warmup=0.01, weight_decay=1e-4
        )
    )

    def check(self) -> None:
        if self.width < 64 or self.width % 4:
            raise UserError(f"--width: DALL-E's networks need a multiple of 4 that is at least 64, not {self.width}.")
        if self.vocab_size < 512:
            raise UserError(f"--vocab_size: DALL-E's networks need at least 512, not {self.vocab_size}.")
        if self.size % TOKEN_PIXELS:
            raise UserError(f"--size: must be a multiple of {TOKEN_PIXELS}, not {self.size}.")


@dataclass(kw_only=True)
class MaskSettings:
    """Blockwise masking."""

    share: Share = 75 / 196
    """Share of the patches to mask. The paper's 40% is 75 of 196."""
    min_block: Count = 16
    """Fewest patches in a rectangle. The last rectangles are smaller, to meet the count exactly."""

    def count(self, patches: int) -> int:
        if not 0 < (count := round(self.share * patches)) < patches:
            raise UserError(
                f"--mask.share {self.share} masks {count} of {patches} patches, but some must be masked and "
                "some must stay."
            )
        return count


@dataclass(kw_only=True)
class PretrainSettings(RunSettings):
    data: DataAddress
    """Shards, the URL of shards, or an image folder."""
    val: DataAddress | None = None
    """Images to evaluate on. Default: some of the training images."""
    tokenizer: TokenizerName = OPENAI_TOKENIZER
    """A run of `beit-adapt tokenizer`, OpenAI's encoder.pkl, or dall-e to fetch that file."""
    tokens: Existing | None = None
    """A cache from `beit-adapt tokens`. It saves the tokenizer's work, but limits each image to the cache's views."""
    backbone: ModelName = "beit_b"
    """An architecture to train from scratch, or a ViT to continue from."""
    size: Count = 224
    """Side of the model's view, a multiple of the patch size."""
    drop_path: Share = 0.1
    """Drop-path rate of the last block."""
    jitter: Share = 0.4
    """Strength of the jitter of brightness, contrast and saturation."""
    min_crop_scale: Share = 0.08
    """Smallest share of an image's area that a crop covers."""
    mask: MaskSettings = field(default_factory=MaskSettings)
    train: TrainSettings = field(
        default_factory=lambda: TrainSettings(
            steps=500_000, batch_size=1024, micro_batch_size=64, lr=1.5e-3, min_lr=1e-5, warmup=10 / 400, clip=3.0
        )
    )


@dataclass(kw_only=True)
class TokenCacheSettings(PretrainSettings):
    """Takes pretraining's recipes, so that both agree on the views."""

    views: Count = 32
    """Distinct views of each image. Pretraining shows them in turn, one an epoch, each time with a new mask."""
