"""A model's class and unknown scores for every target image."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from beit_adapt import ranks
from beit_adapt.models.networks import Classifier
from openset_eval.features import FOR_ADAPTATION, PLAIN, feature_batches, logits_of, target_image
from openset_eval.lists import Targets
from openset_eval.scores import FeatureScores, logit_scores
from openset_eval.settings import VisdaSettings


class Predictions(NamedTuple):
    classes: np.ndarray
    """Always a known class."""
    scores: dict[str, np.ndarray]
    features: Tensor | None
    """(images, views, width), kept only for adaptation. They come out of a norm, so fp16 holds them."""


def predict(
    model: Classifier, targets: Targets, settings: VisdaSettings, feature_scores: FeatureScores | None = None
) -> Predictions:
    known, count = len(model.class_names), len(targets.paths)
    parts: dict[str, list[Tensor]] = defaultdict(list)
    may_adapt = settings.adapt and count >= settings.adaptation.min_images
    image, views = partial(target_image, targets), FOR_ADAPTATION if may_adapt else PLAIN
    for indices, features in feature_batches(model, image, count, settings, "Scoring", views):
        logits = logits_of(model, plain := features[:, 0])
        values = logit_scores(logits, known) | (feature_scores(plain) if feature_scores else {})
        values |= {"index": indices, "class": logits[:, :known].argmax(1)}
        for name, value in (values | ({"features": features.half().cpu()} if settings.adapt else {})).items():
            parts[name].append(value)

    shares = ranks.gathered({name: torch.cat(batches).cpu().numpy() for name, batches in parts.items()})
    columns = {name: np.concatenate([share[name] for share in shares if share]) for name in shares[0]}
    order = columns.pop("index").argsort()
    columns = {name: column[order] for name, column in columns.items()}
    kept = torch.from_numpy(columns.pop("features")) if settings.adapt else None
    return Predictions(columns.pop("class"), columns, kept)
