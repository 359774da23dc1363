"""Segmenters and batches that take a step in milliseconds."""

import torch

from beit_adapt.models.architectures import MiTConfig, ModelConfig, SegmentHeadConfig, ViTConfig
from beit_adapt.models.networks import build_network
from beit_adapt.training.task import Pass
from tests.support import randomized, settings_for

SHAPES = {
    "mit": MiTConfig(depths=(1, 1, 1, 1), widths=(8, 16, 24, 32), heads=(1, 2, 3, 4)),
    "beit": ViTConfig(32, 4, 2, 64, grid=(4, 4), relative_positions="per_block", final_norm=False),
    "dinov2": ViTConfig(32, 2, 2, 64, 14, (3, 3), absolute_positions=True, relative_positions="none", registers=2),
}


def step_settings(*flags):
    return settings_for("uda --config tiny --source . --target . --out unused", *flags)


def small_segmenter(family, hrda=False):
    config = ModelConfig(SHAPES[family], (64, 96), SegmentHeadConfig(channels=8, hrda=hrda), ("road", "sky", "car"))
    model = randomized(build_network(config)).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout2d):
            module.p = 0
    return model


def small_batch(labels=None):
    source, target = torch.randint(256, (2, 2, 3, 64, 96), dtype=torch.uint8)
    blocks = torch.randint(3, (2, 2, 3), dtype=torch.uint8).repeat_interleave(32, 1).repeat_interleave(32, 2)
    labels = blocks if labels is None else torch.full_like(blocks, labels)
    real = torch.ones(2, 64, 96, dtype=torch.bool)
    return {"source": source, "target": target, "labels": labels, "real": real, "trusted": real}


def take(step, batch):
    """All passes of a step as one, with the gradients left in the student."""
    total, terms = 0, {}
    for done in step.passes(step.augment(batch)):
        done.loss.backward()
        total, terms = total + done.loss.detach(), terms | done.terms
    return Pass(total, terms)
