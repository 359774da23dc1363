"""IoU from one confusion matrix over a whole set, as the Cityscapes benchmark measures it."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from beit_adapt import ranks
from beit_adapt.console import percent, say, show_table
from beit_adapt.data.class_sets import CITYSCAPES_CLASSES
from beit_adapt.data.loader import evaluation_batches
from beit_adapt.data.pixels import read_pixels
from beit_adapt.errors import require_finite
from beit_adapt.hardware import inferring, pick_device
from beit_adapt.models.folder import weights_digest
from beit_adapt.models.loading import load_kind
from beit_adapt.models.networks import Segmenter
from beit_adapt.reports.writing import keep_other_results, write_results
from beit_adapt.segmenting import NO_CLASS, apply_overrides, at_model_scale, segment
from beit_adapt.training.run_folder import run_of, stored_settings
from beit_adapt.training.task import Results
from uda_seg.class_file import matched_coding, scored_coding, with_ignored
from uda_seg.label_statistics import require_scorable
from uda_seg.layouts import LabelledSplit
from uda_seg.masks import Coding, read_mask
from uda_seg.settings import EvaluateSettings

NOT_IN_SYNTHIA = ("terrain", "truck", "train")


def confusion_matrix(truth: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """(true class, predicted class) pixel counts."""
    pairs = truth.clamp(max=classes).int() * classes + predicted  # ignored pixels land in one more row
    return pairs.flatten().bincount(minlength=(classes + 1) * classes).view(-1, classes)[:classes]


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def score(confusion: Tensor, class_names: tuple[str, ...], unseen_classes: tuple[str, ...] = ()) -> Results:
    """A class in neither the truth nor the predictions has no IoU, and stays out of the mean."""
    hits = confusion.diagonal()
    unions = confusion.sum(0) + confusion.sum(1) - hits
    iou = {
        name: 100 * hit / union if union else None
        for name, hit, union in zip(class_names, hits.tolist(), unions.tolist(), strict=True)
    }
    results: Results = {"miou": _mean(iou.values()), "class_set": f"all {len(class_names)} classes"}
    if class_names == CITYSCAPES_CLASSES:
        results["miou_19"] = results["miou"]
        results["miou_16"] = _mean(value for name, value in iou.items() if name not in NOT_IN_SYNTHIA)
        if unseen_classes == NOT_IN_SYNTHIA:
            results |= {"miou": results["miou_16"], "class_set": "SYNTHIA's 16 classes"}
    accuracy = 100 * int(hits.sum()) / int(confusion.sum())
    return results | {
        "pixel_accuracy": accuracy,
        "iou": iou,
        "unseen_classes": unseen_classes,
        "confusion": confusion.tolist(),
    }


def evaluate(model: Segmenter, data: LabelledSplit, own_coding: Coding, workers: int | None) -> Results:
    coding, classes, device = data.coding(own_coding), len(model.class_names), model.device

    def sample(index: int) -> dict[str, Tensor]:
        truth = torch.from_numpy(read_mask(data.labels[index], coding))
        return {"image": at_model_scale(read_pixels(data.images[index]), model), "truth": truth}

    confusion = torch.zeros(classes, classes, dtype=torch.int64, device=device)
    broken = torch.zeros((), dtype=torch.int64, device=device)
    for batch in evaluation_batches(sample, len(data), 1, workers, device, "Evaluating"):
        truth = batch["truth"][0]
        predicted = segment(model, batch["image"][0], (len(truth), truth.shape[1]))
        broken += predicted.max() == NO_CLASS
        confusion += confusion_matrix(truth, predicted.clamp(max=classes - 1), classes)
    require_finite(not ranks.total(broken))
    scores = score(ranks.total(confusion).cpu(), model.class_names, model.head_config.unseen_classes)
    protocol = {"size": model.head_config.shorter_side, "inference": model.head_config.inference}
    return {"split": data.title, "images": len(data), **protocol} | scores


def show_results(results: Results) -> None:
    rows = [
        [f"{name} (not in the source)" if name in results["unseen_classes"] else name, percent(value)]
        for name, value in results["iou"].items()
    ]
    show_table(f"{results['split']}, {results['images']} images", ["class", "IoU"], rows)
    say(f"mIoU {percent(results['miou'])} over {results['class_set']}, leaving out any that are undefined.")
    if "miou_16" in results:
        say(f"Over 19 classes {percent(results['miou_19'])}; over SYNTHIA's 16, {percent(results['miou_16'])}.")


def _own_coding(model: Segmenter, data: LabelledSplit, class_file: Path | None) -> Coding:
    if class_file is not None:
        return matched_coding(class_file, model.class_names)
    head = model.head_config
    return scored_coding(data, Coding.from_pairs(model.class_names, head.mask_values), head.class_file_checksum)


def run(settings: EvaluateSettings) -> None:
    keep_other_results(settings.out, "iou")
    ranks.join(pick_device())
    data = LabelledSplit(settings.data, settings.split)
    model = load_kind(settings.model, Segmenter)
    recipe = stored_settings(run_of(Path(settings.model)))  # for `summarize`: the run may be moved or made anew
    apply_overrides(model, settings)
    coding = with_ignored(_own_coding(model, data, settings.classes), settings.ignore_label, data)
    require_scorable(data, data.coding(coding))
    with inferring(model, settings.precision):
        results = evaluate(model, data, coding, settings.workers)
    show_results(results)
    results |= {"model": settings.model, "weights": weights_digest(model), "recipe": recipe}
    ranks.from_first(lambda: write_results(settings.out, results))
