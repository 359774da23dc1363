"""The leaderboard's figures, in percent. A figure that the labels leave undefined is None, never a number."""

import math
import os
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from openset_eval.lists import Targets, plain_path
from openset_eval.submissions import Submission

RESAMPLES = 1000
SCORE_BINS = 4096
MAX_SUBSETS = 32
HISTOGRAM_BINS, ROC_POINTS = 40, 201


def separation(unknown: np.ndarray, scores: np.ndarray) -> dict[str, float | None]:
    """Unknown is the positive class: scores from `threshold95` up flag 95% of it, and `fpr95` of the known images."""
    if unknown.all() or not unknown.any():
        return {"auroc": None, "fpr95": None, "threshold95": None}
    false_rate, true_rate, thresholds = roc_curve(unknown, scores, drop_intermediate=False)
    at = np.searchsorted(true_rate, 0.95)
    auroc = float(roc_auc_score(unknown, scores))
    return {"auroc": 100 * auroc, "fpr95": 100 * float(false_rate[at]), "threshold95": float(thresholds[at])}


def score_curves(unknown: np.ndarray | None, scores: np.ndarray) -> dict[str, Any]:
    """What the report draws, at a size that does not grow with the images."""
    edges = np.histogram_bin_edges(scores.astype(np.float64).round(12), HISTOGRAM_BINS)  # a tiny range has no bins
    groups = {"images": scores} if unknown is None else {"known": scores[~unknown], "unknown": scores[unknown]}
    counts = {
        name: np.histogram(group.clip(edges[0], edges[-1]), edges)[0].tolist()
        for name, group in groups.items()
        if len(group)
    }
    curves: dict[str, Any] = {"edges": edges.tolist(), "counts": counts}
    if len(counts) == 2:
        rates = np.stack(roc_curve(unknown, scores, drop_intermediate=False)[:2], axis=1)
        kept = np.unique(rates.sum(1).searchsorted(np.linspace(0, 2, ROC_POINTS)))  # evenly along the curve
        curves["roc"] = (100 * rates[kept]).round(3).tolist()
    return curves


def _figures(unknown: np.ndarray, correct: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """ACC counts known images only, with no rejection."""
    accuracy = None if unknown.all() else 100 * float(correct[~unknown].mean())
    return {"images": len(unknown), "unknown": int(unknown.sum()), "acc": accuracy, **separation(unknown, scores)}


def _middle_95(resampled: np.ndarray) -> list[float] | None:
    """None where all resamples agree, as after three hits out of three: that shows no certainty."""
    low, high = (100 * np.percentile(resampled, [2.5, 97.5])).tolist()
    return None if math.isclose(low, high) else [low, high]


def _resampled_auroc(unknown: np.ndarray, scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resampling images is drawing new counts for each score, so the cost does not grow with the images."""
    edges = np.unique(np.sort(scores)[:: -(-len(scores) // SCORE_BINS)])
    bins = edges.searchsorted(scores, side="right") - 1
    counts = (np.bincount(bins[side], minlength=len(edges)) for side in (~unknown, unknown))
    known, strange = (rng.multinomial(count.sum(), count / count.sum(), RESAMPLES) / count.sum() for count in counts)
    return (strange * (known.cumsum(1) - known / 2)).sum(1)


def subsets(targets: Targets) -> dict[str, np.ndarray]:
    """The first folders in which the paths differ, where those hold further folders and so are not classes."""
    paths = [plain_path(path) for path in targets.paths]
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (cut back to a whole folder)
    numbers: dict[str, int] = {}
    members = np.array([numbers.setdefault(path[shared:].partition("/")[0], len(numbers)) for path in paths])
    if len(numbers) > MAX_SUBSETS or not any(path.count("/", shared) > 1 for path in paths):
        return {}
    return {name: members == number for name, number in sorted(numbers.items())}


def score_submission(targets: Targets, submission: Submission, known_classes: int) -> dict[str, Any]:
    assert targets.labels is not None
    unknown, correct = targets.labels >= known_classes, submission.classes == targets.labels
    for label, others in targets.also_right.items():
        correct |= (targets.labels == label) & np.isin(submission.classes, others)

    figures, rng = _figures(unknown, correct, submission.scores), np.random.default_rng(0)
    if figures["acc"] is not None:
        known = int((~unknown).sum())
        figures["acc_interval"] = _middle_95(rng.binomial(known, figures["acc"] / 100, RESAMPLES) / known)
    if figures["auroc"] is not None:
        figures["auroc_interval"] = _middle_95(_resampled_auroc(unknown, submission.scores, rng))
    present, members, sizes = np.unique(targets.labels[~unknown], return_inverse=True, return_counts=True)
    accuracies = 100 * np.bincount(members, correct[~unknown]) / sizes
    figures["class_acc"] = dict(zip(map(str, present), accuracies.tolist(), strict=True))
    figures["subsets"] = {
        name: _figures(unknown[rows], correct[rows], submission.scores[rows]) for name, rows in subsets(targets).items()
    }
    return figures
