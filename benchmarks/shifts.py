"""What open-set adaptation adds on a labelled list, as it is and under disturbances, beside what labels would add.

python -m benchmarks.shifts --models RUN [RUN ...] --source DATA --list FILE --out DIR [--only blur] [--sizes 60]
"""

import argparse
import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from beit_adapt.cli import COMMANDS, exiting_on_errors
from beit_adapt.console import console, show_table
from beit_adapt.data.images import to_tensor
from beit_adapt.data.pixels import to_image
from beit_adapt.errors import UserError
from beit_adapt.hardware import inferring
from beit_adapt.models.loading import load_kind
from beit_adapt.models.networks import Classifier
from beit_adapt.publishing import require_empty, write_json
from openset_eval.adaptation import adapt
from openset_eval.features import FOR_ADAPTATION, feature_batches, known_head, logits_of, target_image
from openset_eval.lists import Targets, read_list
from openset_eval.scores import FeatureScores
from openset_eval.settings import VisdaSettings
from openset_eval.source_statistics import source_statistics

FOLDS, DRAWS = 5, 30
MIN_SIZE = 20  # a smaller draw may hold no known image
Disturbance = Callable[[Image.Image], Image.Image]


def _noise(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image)
    noisy = np.random.default_rng(int(pixels.sum())).normal(pixels, 50)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def _compressed(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=5)
    return Image.open(file).convert("RGB")


DISTURBANCES: dict[str, Disturbance] = {
    "none": lambda image: image,
    "noise": _noise,
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "compression": _compressed,
    "blocks": lambda image: image.reduce(6).resize(image.size, Image.Resampling.NEAREST),
    "flat_colours": lambda image: ImageOps.posterize(image.filter(ImageFilter.MedianFilter(7)), 2),
    "solarised": ImageOps.solarize,
    "lines": lambda image: image.convert("L").filter(ImageFilter.CONTOUR).convert("RGB"),
}


def features_of(model: Classifier, targets: Targets, disturb: Disturbance, settings: VisdaSettings) -> Tensor:
    def image(index: int) -> Tensor:
        return to_tensor(disturb(to_image(target_image(targets, index))))

    batches = feature_batches(model, image, len(targets.paths), settings, "Scoring", FOR_ADAPTATION)
    return torch.cat([part for _, part in batches])


def with_labels(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each image's class by a linear probe that has seen the labels of the other folds."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return cross_val_predict(probe, features, labels, cv=StratifiedKFold(FOLDS, shuffle=True, random_state=0))


def accuracies(settings: VisdaSettings, disturbances: list[str], sizes: list[int]) -> dict[str, dict]:
    """For each disturbance: source only, adapted, and with labels. For each size: the gains on random parts."""
    if settings.list.is_dir() or (targets := read_list(settings.list, settings.root)).labels is None:
        raise UserError(f"--list: {settings.list} must be a list file with labels.")
    if not all(MIN_SIZE <= size <= len(targets.paths) for size in sizes):
        raise UserError(f"--sizes: each must be from {MIN_SIZE} to the list's {len(targets.paths)} images.")
    assert settings.source is not None
    model = load_kind(str(settings.model), Classifier)
    classes, found = len(model.class_names), {}
    known = targets.labels < classes
    with inferring(model, settings.precision):
        head = known_head(model)
        scorer = FeatureScores(source_statistics(model, settings.source, settings), *head)
        shifted = {name: features_of(model, targets, DISTURBANCES[name], settings) for name in disturbances}
        scores = {name: scorer(views[:, 0])["mahalanobis"].cpu().numpy() for name, views in shifted.items()}
    gains: dict[int, list[float]] = {size: [] for size in sizes}
    rng, at_any_size = np.random.default_rng(0), replace(settings.adaptation, min_images=1)
    for name, views in shifted.items():
        before = logits_of(model, features := views[:, 0])[:, :classes].argmax(1).cpu().numpy()
        after, _ = adapt(views.half(), *head, before, scores[name], settings.adaptation)
        truth = targets.labels[known]
        guesses = before[known], after[known], with_labels(features.cpu().numpy()[known], truth)
        found[name] = [100 * float((guess == truth).mean()) for guess in guesses]
        for size in sizes * DRAWS:
            part = np.sort(rng.permutation(len(before))[:size])
            with console.capture():
                after, _ = adapt(views[part].half(), *head, before[part], scores[name][part], at_any_size)
            hits = [(guess == targets.labels[part])[known[part]].mean() for guess in (before[part], after)]
            gains[size].append(100 * float(hits[1] - hits[0]))
    return {"acc": found, "gains": gains}


@exiting_on_errors()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", required=True)
    for name in ("--source", "--list", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=DISTURBANCES, default=list(DISTURBANCES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[], help="also adapt to random parts of these sizes")
    options = parser.parse_args(arguments)
    require_empty(options.out)

    flags = [f"--{name}={getattr(options, name)}" for name in ("source", "list", "out")]
    settings = {model: COMMANDS["visda"].parse("visda", [*flags, f"--model={model}"]) for model in options.models}
    runs = {model: accuracies(settings[model], options.only, options.sizes) for model in settings}
    write_json(options.out / "shifts.json", runs)
    means = {name: np.mean([run["acc"][name] for run in runs.values()], axis=0) for name in options.only}
    rows = [[name, *(f"{value:.1f}" for value in values)] for name, values in means.items()]
    show_table("ACC, as the mean over models", ["disturbance", "source only", "adapted", "with labels"], rows)
    gains = {size: np.concatenate([run["gains"][size] for run in runs.values()]) for size in options.sizes}
    rows = [
        [str(size), *(f"{value:.1f}" for value in (gain.mean(), 100 * (gain < 0).mean(), gain.min()))]
        for size, gain in gains.items()
    ]
    if rows:
        show_table("Gain in ACC on parts of the list", ["images", "mean", "% of draws that lose", "worst"], rows)


if __name__ == "__main__":
    main()
