"""`beit-adapt uda`: ties the data, the step and the evaluation to the training loop."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from beit_adapt.data.loader import Batch
from beit_adapt.errors import UserError, some
from beit_adapt.models.architectures import SegmentHeadConfig, ViTConfig
from beit_adapt.models.networks import Segmenter
from beit_adapt.models.transfer import open_backbone, transfer, with_own_tables
from beit_adapt.training.start import train
from beit_adapt.training.task import Pass, Results, Task
from uda_seg.domains import Domains
from uda_seg.evaluation import evaluate, show_results
from uda_seg.health import CollapseWatch
from uda_seg.settings import AdaptationSettings
from uda_seg.step import AdaptationStep
from uda_seg.strips import save_strips

LARGE_STEP_PIXELS = 2 * 512 * 512


def build_segmenter(settings: AdaptationSettings, class_names: tuple[str, ...], **about_data: Any) -> Segmenter:
    start = open_backbone(settings.backbone, settings.architecture)
    shape, head = start.config.architecture, settings.head
    masks_tokens = settings.mic.enabled and settings.mic.masking != "pixels"
    if masks_tokens and not (isinstance(shape, ViTConfig) and (shape.mask_token or start.tensors is None)):
        raise UserError(f"--mic.masking {settings.mic.masking} needs a mask token, and {settings.backbone} has none.")
    if isinstance(shape, ViTConfig):
        token = 2 * shape.stride if settings.hrda else shape.stride
        if settings.hrda and any(side % token for side in settings.crop_size):
            raise UserError(f"--crop: with this backbone, HRDA needs multiples of {token}, not {settings.crop}.")
        rows, columns = (-(-side // token) for side in settings.crop_size)
        final_norm = shape.final_norm and head.decoder == "light"
        shape = replace(with_own_tables(shape), grid=(rows, columns), mask_token=masks_tokens, final_norm=final_norm)
    elif head.decoder == "light":
        raise UserError("--head.decoder light needs a ViT, but the backbone is a MiT.")
    inference = head.inference or ("sliding" if isinstance(shape, ViTConfig) or settings.hrda else "whole")
    head_config = SegmentHeadConfig(head.decoder, head.channels, settings.hrda, inference=inference, **about_data)
    config = replace(
        start.config, architecture=shape, image_size=settings.crop_size, head=head_config, class_names=class_names
    )
    model = transfer(start, config, settings.drop_path)
    assert isinstance(model, Segmenter)
    return model


class AdaptationTask(Task):
    def __init__(self, settings: AdaptationSettings, device: torch.device) -> None:
        super().__init__(settings.train, device)
        self.domains = domains = Domains(settings)
        self.samples, self.data_identity = len(domains.source), domains.identity
        names = domains.coding.class_names
        if strangers := [name for name in settings.feature_distance.classes if name not in names]:
            raise UserError(
                f"--feature_distance.classes: {some(strangers)} are not among {some(names)}. Pass [] for none."
            )
        self.model = build_segmenter(
            settings,
            names,
            shorter_side=domains.target_size,
            mask_values=domains.coding.as_pairs(),
            class_file_checksum=domains.class_file_checksum,
            unseen_classes=domains.unseen_classes,
        ).to(device)
        self.step = AdaptationStep(self.model, settings, torch.tensor(domains.class_weights).float())
        self.first_adapting_step = round(settings.teacher.start * self.steps)
        self.turning_points = (self.first_adapting_step,) if self.step.teacher else ()
        if settings.train.micro_batch_size * math.prod(settings.crop_size) >= LARGE_STEP_PIXELS:
            self.usual_recompute = "mlp"
        self.replayable = not settings.hrda and settings.perturbation != "random"  # these draw shapes or places anew
        self.watch = CollapseWatch(names)

    def decays(self, name: str, parameter: Tensor) -> bool:
        """DAFormer spares only the encoder's norms. A ViT follows BEiT's rule."""
        if isinstance(self.model.config.architecture, ViTConfig):
            return super().decays(name, parameter)
        return not (name.startswith("backbone.") and "norm" in name)

    def modules(self) -> dict[str, nn.Module]:
        others = {"teacher": self.step.teacher, "frozen": self.step.frozen}
        return super().modules() | {name: module for name, module in others.items() if module is not None}

    def sample(self, position: int) -> dict[str, Any]:
        return self.domains.sample(position)

    def augment(self, batch: Batch, step: int) -> Batch:
        return self.step.augment(batch, adapting=step >= self.first_adapting_step)

    def passes(self, batch: Batch, step: int) -> Iterator[Pass]:
        return self.step.passes(batch)

    def after_step(self, step: int) -> None:
        if self.step.teacher is not None and step + 1 >= self.first_adapting_step:
            self.step.teacher.follow(self.model, step + 1 - self.first_adapting_step)

    def review(self, terms: dict[str, Any]) -> dict[str, Any]:
        if shares := terms.get("pseudo_label_shares"):
            self.watch.observe(shares, terms["confident_share"])
            terms = terms | {"pseudo_label_shares": dict(zip(self.model.class_names, shares, strict=True))}
            if self.watch.collapsed:
                terms["collapsed"] = [self.model.class_names[index] for index in sorted(self.watch.collapsed)]
        return terms

    def evaluate(self) -> Results:
        val = self.domains.val
        return {} if val is None else evaluate(self.model, val, self.domains.val_coding, self.train.workers)

    def draw(self, folder: Path, step: int) -> None:
        teacher = self.step.teacher if step >= self.first_adapting_step else None
        save_strips(folder / "strips.png", self.domains, self.model, teacher, self.train.micro_batch_size)

    def show(self, results: Results) -> None:
        if "miou" in results:
            show_results(results)


def run(settings: AdaptationSettings) -> None:
    train(settings, AdaptationTask)
