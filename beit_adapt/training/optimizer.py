"""AdamW's parameter groups and the learning rate as a function of the step."""

import math
from collections import defaultdict

import torch
from torch import nn

from beit_adapt.training.task import Phase, Task


def learning_rate(step: int, phase: Phase) -> float:
    train, steps, done = phase.train, phase.stop - phase.start, step - phase.start
    warmup = round(train.warmup * steps)
    if done < warmup:
        return train.peak_lr * (done + 1) / warmup
    progress = (done - warmup) / (steps - warmup)
    height = 1 - progress if train.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    floor = min(train.min_lr, train.peak_lr)
    return floor + (train.peak_lr - floor) * height


def build_optimizer(task: Task, phase: Phase) -> torch.optim.AdamW:
    """Each group carries its `lr_scale`. Parameters whose rate would be 0 are frozen."""
    train = phase.train
    layers = task.model.backbone.layers() if hasattr(task.model, "backbone") else []
    scales = {
        parameter: train.layer_decay ** (len(layers) - index)
        for index, layer in enumerate(layers)
        for parameter in layer
    }
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in task.model.named_parameters():
        unlayered = float(train.layer_decay > 0) if name.startswith("backbone.") else train.head_lr_scale
        scale = scales.get(parameter, unlayered)
        parameter.requires_grad_(scale > 0)
        if scale > 0:
            groups[scale, train.weight_decay * task.decays(name, parameter)].append(parameter)
    return torch.optim.AdamW(
        [{"params": members, "lr_scale": scale, "weight_decay": decay} for (scale, decay), members in groups.items()],
        lr=train.peak_lr,
        fused=True,
    )
