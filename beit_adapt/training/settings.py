"""Settings that all trainers share."""

import math
from dataclasses import dataclass
from typing import Literal

from beit_adapt.checks import Count, Output, Place, Positive, Precision, Share, Weight, Whole
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import ARCHITECTURES

# What may change between the starts of one run, because the weights depend on it only through rounding.
FREE_SETTINGS = frozenset(
    {"out", "val", "dry_run"}
    | {f"train.{name}" for name in ("workers", "recompute", "compile", "cuda_graphs")}
    | {f"train.{name}" for name in ("log_every", "eval_every", "save_every", "save_minutes")}
    | {f"train.{name}" for name in ("keep_states", "keep_milestones", "max_skipped_steps", "max_damaged_share")}
)
# What a branch may change as well. The state's phase, teacher and optimiser hold under any value of these.
BRANCH_SETTINGS = (
    *(f"train.{name}" for name in ("lr", "min_lr", "head_lr_scale", "clip", "precision", "seed")),
    "high_resolution.lr",
)


@dataclass(kw_only=True)
class TrainSettings:
    """Length, batch, optimiser and upkeep of the run."""

    steps: Count | None = None
    """Optimiser steps."""
    epochs: Positive | None = None
    """Passes over the data, in place of train.steps. Whichever is set later counts."""
    batch_size: Count = 64
    """Samples in a step, over all ranks."""
    micro_batch_size: Count = 32
    """Samples in one forward pass. Each rank accumulates its share of a step's micro-batches."""
    seed: Whole = 0
    """Fixes the initial weights, the sample order and all augmentation."""

    lr: Positive = 1e-3
    """Peak learning rate."""
    lr_batch_size: Count | None = None
    """The batch size that train.lr is meant for. If set, the rate scales linearly with train.batch_size."""
    min_lr: Weight = 0.0
    """Learning rate at the end."""
    warmup: Share = 0.05
    """Share of the steps over which the rate rises to its peak. A second resolution warms up again."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """How the rate falls after the warm-up."""
    head_lr_scale: Positive = 1.0
    """The head's rate, as a multiple of the backbone's."""
    layer_decay: Share = 1.0
    """Each backbone layer's rate, as a share of the next layer's. 0 freezes the backbone."""
    weight_decay: Weight = 0.05
    """AdamW's weight decay."""
    clip: Positive | None = None
    """Largest gradient norm."""

    precision: Precision = "auto"
    """auto is bf16 where the hardware has it, fp16 on a V100, and fp32 elsewhere. Weights stay in fp32."""
    zero_stage: Literal[0, 1, 2] = 0
    """1 and 2 split the optimiser over ranks. They tie the run to its number of ranks, and rule out fp16."""
    recompute: Literal["auto", "none", "mlp", "blocks"] = "auto"
    """What the backward pass computes again, to save memory. auto is mlp for large adaptation steps, else none."""
    compile: bool | None = None
    """Compile the blocks, heads and attention loss. Default: on an A100 or newer, for 1,000 steps or more."""
    cuda_graphs: bool | None = None
    """Record a micro-batch's kernels once and replay them, so that the GPU need not wait. Default: on a single GPU."""
    workers: Whole | None = None
    """Loader processes for each rank. Default: a GPU's cores but one, or a quarter of a CPU's; at most 8."""

    log_every: Count = 50
    """Steps between lines of metrics.jsonl."""
    eval_every: Count | None = None
    """Steps between evaluations. There is always one at the end."""
    save_every: Count = 5000
    """Steps between saves."""
    save_minutes: Positive = 15.0
    """Longest time between saves."""
    keep_states: Count = 2
    """Saved states to keep. With two, a damaged state has one to fall back on."""
    keep_milestones: Whole = 2
    """Until the run ends, also keep the first state from this many of its latest tenths, for --branch_from."""
    max_skipped_steps: Count = 25
    """Stop after this many non-finite steps in a row."""
    max_damaged_share: Share = 0.01
    """Stop when more than this share of the training images, rounded up, cannot be read."""

    def check(self) -> None:
        if self.total_steps(samples=1) == 0:  # no length is set
            raise UserError("Set --train.steps or --train.epochs.")
        self.micro_batch_size = min(self.micro_batch_size, self.batch_size)
        self.micro_batches_per_rank(1)
        self.check_zero(self.precision == "fp16")

    def check_zero(self, fp16: bool) -> None:
        if fp16 and self.zero_stage:
            raise UserError(
                f"--train.zero_stage {self.zero_stage} cannot run in fp16: DeepSpeed would clip gradients that are "
                "still loss-scaled. Use --train.zero_stage 0."
            )

    def micro_batches_per_rank(self, ranks: int) -> int:
        turns, rest = divmod(self.batch_size, self.micro_batch_size * ranks)
        if rest:
            fitting = math.gcd(self.batch_size // ranks, self.micro_batch_size)
            remedy = (
                f"Choose a --train.batch_size that is a multiple of {self.micro_batch_size * ranks}."
                if self.batch_size % ranks
                else f"--train.micro_batch_size {fitting} would fit."
            )
            raise UserError(
                f"--train.batch_size {self.batch_size} does not split into micro-batches of {self.micro_batch_size} "
                f"on {ranks} rank(s). {remedy}"
            )
        return turns

    def total_steps(self, samples: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * samples / self.batch_size)

    @property
    def peak_lr(self) -> float:
        return self.lr * self.batch_size / (self.lr_batch_size or self.batch_size)


@dataclass(kw_only=True)
class RunSettings:
    out: Output
    """The run folder. The same command again resumes the run in it."""
    dry_run: bool = False
    """Check data, weights, disk and memory, time a few steps, and write nothing."""
    branch_from: Place | None = None
    """A state of another run, RUN/state/step-N, to go on from with another rate, clipping, precision or seed."""
    train: TrainSettings


@dataclass(kw_only=True)
class BackboneRunSettings(RunSettings):
    architecture: str | None = None
    """The size that the backbone must have, such as beit_b or mit_b5."""
    drop_path: Share = 0.1
    """Drop-path rate of the last block."""

    def check(self) -> None:
        if self.architecture is not None and self.architecture not in ARCHITECTURES:
            raise UserError(f"--architecture: '{self.architecture}' is not one of {', '.join(ARCHITECTURES)}.")
