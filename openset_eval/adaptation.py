"""Label-free adaptation: self-training of the LayerNorm parameters, on the target images that look known."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import entropy
from timm.data import create_transform
from torch import Tensor, nn
from torch.utils.data import default_collate

from beit_adapt import ranks
from beit_adapt.console import say, track
from beit_adapt.data.images import centre_crop
from beit_adapt.data.loader import Batch, load_each, to_device
from beit_adapt.data.order import SampleOrder, Stream, seed_all
from beit_adapt.hardware import autocast, inferring, pick_dtype, pick_workers
from beit_adapt.models.networks import Classifier
from openset_eval.features import logits_of, target_image
from openset_eval.lists import Targets
from openset_eval.predictions import Predictions, predict
from openset_eval.settings import VisdaSettings

MIN_IMAGES = 32
# Signs that adaptation has gone wrong. Past either, its result is thrown away.
MAX_CONFIDENT_FLIPS = 0.02
MIN_VARIETY = 0.9


def choose_images(before: Predictions, unknown_scores: np.ndarray, share: float) -> np.ndarray:
    """The most familiar images of each predicted class, so that a class that shifted further is not left out."""
    order = np.lexsort((unknown_scores, before.classes))
    groups = np.split(order, np.flatnonzero(np.diff(before.classes[order])) + 1)
    return np.concatenate([group[: math.ceil(share * len(group))] for group in groups])


def _batches(model: Classifier, targets: Targets, chosen: np.ndarray, settings: VisdaSettings) -> Iterator[Batch]:
    options, size = settings.adaptation, model.config.image_size
    steps = min(options.max_steps, math.ceil(options.epochs * len(chosen) / options.batch_size))
    order = SampleOrder([len(chosen)], options.seed)
    disturb = create_transform(
        size,
        is_training=True,
        scale=(0.4, 1.0),
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        mean=model.config.mean,
        normalize=False,
    )

    def load(step: int) -> Batch:
        seed_all(options.seed, Stream.SAMPLE, step)
        indices = [chosen[order[step * options.batch_size + slot]] for slot in range(options.batch_size)]
        return default_collate([{"image": disturb(target_image(targets, index)), "index": index} for index in indices])

    for batch in track(load_each(load, range(steps), pick_workers(settings.workers, model.device)), "Adapting", steps):
        yield to_device(batch, model.device)


def _self_train(model: Classifier, batches: Iterator[Batch], labels: Tensor, settings: VisdaSettings) -> None:
    options, device, known = settings.adaptation, model.device, len(model.class_names)
    model.requires_grad_(False)
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm))
    parameters = [parameter.requires_grad_() for norm in norms for parameter in norm.parameters()]
    source = [parameter.detach().clone() for parameter in parameters]
    optimizer, dtype = torch.optim.Adam(parameters, options.lr, fused=True), pick_dtype(settings.precision, device)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=dtype == torch.float16)
    for batch in batches:
        with autocast(device, dtype):
            logits = logits_of(model, model.embed(model.normalize(batch["image"])))[:, :known]
        scaler.scale(F.cross_entropy(logits, labels[batch["index"]], label_smoothing=0.1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(parameters, source, options.anchor)
def adapt(*a): pass
