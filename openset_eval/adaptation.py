"""Label-free adaptation: the class decision is refitted to how the target's own features cluster.

The network stays frozen, so the unknown score is left as it is. Each image comes in several views.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.console import say
from openset_eval.scores import whitening
from openset_eval.settings import AdaptSettings

SHARPNESS = 3.0
# The say in the decision of an image's neighbours, of its class's size, and of the head's bias in the target.
NEIGHBOUR_SAY, SIZE_SAY, BIAS_SAY = 0.5, 0.3, 0.3
# A prototype made of this many images' weight gets half of its say.
HALF_TRUST_MASS = 1.0
# In units of the mean variance between views. The more there is, the less `_steadied` changes the features.
SHRINKAGE = 3.0
MAX_GROUP, MAX_GROUP_LOGITS = 50_000, 50_000_000
ROWS_AT_ONCE = 2048

# A view or a result that changes more of the surest predictions looks wrong, and is not used.
MAX_CONFIDENT_FLIPS = 0.1


def _standardised(values: Tensor) -> Tensor:
    """On one scale, however confident the model is."""
    centred = values - values.mean(1, keepdim=True)
    return centred / centred.std().clamp(min=1e-12)


def _steadied(views: Tensor) -> Tensor:
    """The views' mean, with less say for directions in which one image's views differ: those do not tell classes."""
    means = views.mean(1)
    deviations = (views - means[:, None]).flatten(0, 1)
    scatter = deviations.T @ deviations
    scatter /= scatter.diagonal().mean().clamp(min=1e-12)
    scatter.diagonal().add_(SHRINKAGE)
    return means @ whitening(scatter)


def _centred(features: Tensor, classes: Tensor) -> Tensor:
    """Without what all target images share, which says nothing about their class."""
    sizes = classes.bincount()
    # No class has over half the say. The plain mean would lie on a dominant one, and leave only noise of it.
    says = (sizes.clamp(max=(len(classes) - sizes.max()).clamp(min=1)) / sizes.clamp(min=1))[classes]
    return features - F.normalize(says, p=1, dim=0) @ features


def _neighbours(unit: Tensor, count: int) -> Tensor:
    nearest = [(rows @ unit.T).topk(min(count + 1, len(unit))).indices for rows in unit.split(ROWS_AT_ONCE)]
    return torch.cat(nearest)[:, 1:]  # the first is the image itself


def _log_sizes(chances: Tensor, weights: Tensor) -> Tensor:
    """Of the classes, shrunk to their mean by as much of their spread as chance explains."""
    sizes, noise = weights @ chances, weights.square().sum() / chances.shape[1]
    return (sizes.mean().lerp(sizes, (1 - noise / sizes.var()).clamp(min=0)) + 0.5).log()


def _soft_k_means(
    unit: Tensor, source: Tensor, neighbours: Tensor, familiarity: Tensor, voters: Tensor, settings: AdaptSettings
) -> Tensor:
    """Starts from the source logits and stays near them. Only the `voters` shape the prototypes."""
    chances = (SHARPNESS * source).softmax(1)
    for _ in range(settings.rounds):
        votes = chances * (familiarity * voters)[:, None]  # (images, classes)
        prototypes, masses = votes.T @ unit, votes.sum(0)
        # Each image is compared with prototypes that leave it out, so that it cannot confirm itself.
        overlap = unit @ prototypes.T
        lengths = (prototypes.square().sum(1) - 2 * votes * overlap + votes.square()).clamp(min=1e-12).sqrt()
        others = (masses - votes).clamp(min=0)
        trust = settings.prototype_share * others / (others + HALF_TRUST_MASS)
        # The head's bias is its mean logits when all classes count alike, however common each is.
        evenly = F.normalize(votes @ (1 / (masses + HALF_TRUST_MASS)), p=1, dim=0)
        logits = (source - BIAS_SAY * evenly @ source).lerp(_standardised((overlap - votes) / lengths), trust)
        logits += NEIGHBOUR_SAY * F.embedding_bag(neighbours, chances, mode="mean")
        logits += SIZE_SAY * _log_sizes(chances, familiarity)  # or rare classes would eat into the common ones
        chances = (SHARPNESS * logits).softmax(1)
    return chances.argmax(1)


def _refit(features: Tensor, logits: Tensor, unknown_scores: Tensor, settings: AdaptSettings) -> Tensor:
    """Two halves of the target each fit their own prototypes, and overrule the `logits` only where both agree.

    A real shift moves both alike. Sampling noise, which would only harm a model that already fits, does not.
    """
    unit = F.normalize(_centred(features, logits.argmax(1)))
    strangeness = unknown_scores.argsort(stable=True).argsort()
    familiarity = (1 - strangeness / len(unit)) ** 3
    neighbours, source = _neighbours(unit, settings.neighbours), _standardised(logits)
    first, second = (
        _soft_k_means(unit, source, neighbours, familiarity, strangeness % 2 == half, settings) for half in (0, 1)
    )
    return torch.where(first == second, first, logits.argmax(1))


def _overturns(before: Tensor, after: Tensor, confident: Tensor) -> bool:
    return bool((before != after)[confident].sum() > MAX_CONFIDENT_FLIPS * confident.sum())


def _adapt_group(
    views: Tensor, weight: Tensor, bias: Tensor, unknown_scores: Tensor, settings: AdaptSettings
) -> tuple[Tensor, Tensor]:
    """The adapted classes, and which images the source model was sure of."""
    logits = F.linear(views, weight, bias)  # (images, views, classes)
    classes, margins = logits.argmax(2), -logits[:, 0].topk(2).values.diff()[:, 0]
    confident = (margins >= margins.median()) & (unknown_scores <= unknown_scores.median())
    # A model may fail at another scale, or its classes may change in a mirror.
    sound = [view for view in range(views.shape[1]) if not _overturns(classes[:, 0], classes[:, view], confident)]
    return _refit(_steadied(views[:, sound]), logits[:, sound].mean(1), unknown_scores, settings), confident


def adapt(
    views: Tensor,
    weight: Tensor,
    bias: Tensor,
    classes: np.ndarray,
    unknown_scores: np.ndarray,
    settings: AdaptSettings,
) -> tuple[np.ndarray, dict[str, Any]]:
    """The adapted classes, and an account of what happened.

    `views` are (images, views, width) features, the plain view first. `weight` and `bias` are the known classes' head.
    """
    before = torch.from_numpy(classes)
    after, confident = before.clone(), torch.zeros(len(before), dtype=torch.bool)
    objection = None
    if len(before) < settings.min_images:
        objection = f"the target has under {settings.min_images} images (--adaptation.min_images)"
    else:
        # Random groups of bounded size keep time and memory linear in the target.
        shuffled = np.random.default_rng(0).permutation(len(before))
        largest = min(MAX_GROUP, MAX_GROUP_LOGITS // len(weight))
        for group in np.array_split(shuffled, math.ceil(len(before) / largest)):
            scores = torch.from_numpy(unknown_scores[group]).to(weight.device)
            found = _adapt_group(views[group].to(weight), weight, bias, scores, settings)
            after[group], confident[group] = (part.cpu() for part in found)
        if _overturns(before, after, confident):
            objection = "it overturned predictions that the source model was sure of"
    if objection:
        say(f"Adaptation was not used, because {objection}. The adapted predictions are the source model's.")
        return classes, {"used": False, "reason": objection}
    changed = int((before != after).sum())
    say(f"Adaptation changed {changed:,} of {len(before):,} predictions.")
    return after.numpy(), {"used": True, "changed": changed}
