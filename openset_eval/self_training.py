"""A copy of the classifier learns its own surest predictions on the target, from small random crops."""

import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from beit_adapt import ranks
from beit_adapt.data.loader import Batch
from beit_adapt.hardware import pick_dtype, when_out_of_memory
from beit_adapt.models.networks import Classifier
from beit_adapt.training.settings import TrainSettings
from beit_adapt.training.stepping import train_in_memory
from beit_adapt.training.task import Pass, Results, Task
from openset_eval.features import FOR_ADAPTATION, MIRRORED, SMALLER, Reader, View
from openset_eval.refitting import BIAS_SAY, random_groups, sound_views, surest
from openset_eval.settings import VisdaSettings

KEPT_SHARE = 0.6  # of each class's images
BATCH_SIZE = 16
SCALE = 0.56  # of the model's resolution: a harder task than the one that gave the labels, at a third of the cost
MIN_CROP_AREA = 0.4
SMOOTHING = 0.1


class Lessons(NamedTuple):
    images: np.ndarray
    classes: np.ndarray
    chances: np.ndarray
    """Of each image, to be drawn."""
    sound: list[View]
    """The views in which the model sees the same classes."""


def choose_lessons(
    views: Tensor, weight: Tensor, bias: Tensor, classes: np.ndarray, unknown_scores: np.ndarray
) -> Lessons:
    """Of each class, the images that lie furthest inside it and look the most known."""
    group = random_groups(len(classes))[0]
    logits, labels = F.linear(views[group].to(weight), weight, bias).cpu(), torch.from_numpy(classes[group])[:, None]
    strangeness = torch.from_numpy(unknown_scores[group])
    sound = sound_views(logits, surest(logits, strangeness))
    logits = logits[:, sound].mean(1)
    logits -= BIAS_SAY * logits.mean(0)
    margins = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).amax(1)
    merits = margins.argsort(stable=True).argsort() - strangeness.argsort(stable=True).argsort()
    best_first = group[merits.argsort(stable=True, descending=True)]
    by_class = (best_first[classes[best_first] == label] for label in np.unique(classes[group]))
    kept = [images[: math.ceil(KEPT_SHARE * len(images))] for images in by_class]
    chances = np.concatenate([np.full(len(images), len(images) ** -0.5) for images in kept])  # halfway to balanced
    images = np.concatenate(kept)
    return Lessons(images, classes[images], chances / chances.sum(), [FOR_ADAPTATION[view] for view in sound])


def train_settings(lessons: Lessons, settings: VisdaSettings) -> TrainSettings:
    """Up to 16 ranks in a power of two split the same batches. Others round the batch up."""
    adaptation = settings.adaptation
    largest = max(1, min(BATCH_SIZE // ranks.count(), settings.batch_size // 2))
    micro_batch_size = 2 ** int(math.log2(largest))
    at_once = micro_batch_size * ranks.count()
    return TrainSettings(
        steps=min(adaptation.max_steps, math.ceil(adaptation.epochs * len(lessons.images) / BATCH_SIZE)),
        batch_size=math.ceil(BATCH_SIZE / at_once) * at_once,
        micro_batch_size=micro_batch_size,
        lr=adaptation.lr,
        warmup=0.1,
        schedule="linear",
        head_lr_scale=0,  # so that one head reads the features of both networks
        layer_decay=0.9,
        weight_decay=0,
        workers=settings.workers,
    )


class SelfTraining(Task):
    replayable = True

    def __init__(self, model: Classifier, image: Reader, lessons: Lessons, train: TrainSettings) -> None:
        super().__init__(train, model.device)
        self.model, self.image, self.lessons, self.samples = model, image, lessons, len(lessons.images)
        size = View(SCALE if SMALLER in lessons.sound else 1).size(model)
        flip = v2.RandomHorizontalFlip(0.5 if MIRRORED in lessons.sound else 0)
        self.disturb = v2.Compose([v2.RandomResizedCrop(size, (MIN_CROP_AREA, 1)), flip])

    def sample(self, position: int) -> dict[str, Any]:
        images, classes, chances, _ = self.lessons
        drawn = np.random.choice(self.samples, p=chances)
        return {"image": self.disturb(self.image(images[drawn])), "label": classes[drawn]}

    def passes(self, batch: Batch, step: int) -> Iterator[Pass]:
        logits = self.model(batch["image"])[:, : len(self.model.class_names)]
        yield Pass(F.cross_entropy(logits.float(), batch["label"], label_smoothing=SMOOTHING), {})

    def evaluate(self) -> Results:
        return {}


def self_trained(model: Classifier, image: Reader, lessons: Lessons, settings: VisdaSettings) -> Classifier:
    with when_out_of_memory("Lower --batch_size, or leave self-training out with --adaptation.epochs 0."):
        task = SelfTraining(deepcopy(model), image, lessons, train_settings(lessons, settings))
        train_in_memory(task, pick_dtype(settings.precision, model.device), "Self-training")
    return task.model.eval()
