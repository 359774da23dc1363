"""Top-1 and top-5 accuracy, and whether the unknown class has been learnt."""

from statistics import fmean

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.data.image_sets import ImageSet
from beit_adapt.data.loader import evaluation_batches
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.data.pixels import centre_crop
from beit_adapt.errors import require_finite, some
from beit_adapt.models.networks import Classifier, as_float
from beit_adapt.training.task import Results
from finetune.settings import FinetuneSettings
from finetune.unknown_class import make_meshes

MAX_MESHES = 2048


def validate(model: Classifier, images: ImageSet, settings: FinetuneSettings) -> Results:
    """`mesh_auroc` is how well the unknown class tells new meshes of these images from the images themselves."""
    device, known, labels = model.device, len(model.class_names), images.label_map(model.class_names)

    def sample(index: int) -> dict[str, object]:
        image = centre_crop(images.pixels(index), model.config.image_size, model.head_config.crop_ratio)
        return {"image": image, "label": labels[images.label(index)], "index": index}

    # For each class: top-1 hits, top-5 hits, finite outputs, and images.
    tallies = torch.zeros(known, 4, dtype=torch.int64, device=device)
    real_scores: list[float] = []
    mesh_scores: list[float] = []
    size, workers = settings.train.micro_batch_size, settings.train.workers
    for batch in evaluation_batches(sample, len(images), size, workers, device, "Evaluating"):
        logits = model(batch["image"]).float()
        ranked = logits[:, :known].topk(min(5, known)).indices == batch["label"][:, None]
        marks = [ranked[:, 0], ranked.any(1), logits.isfinite().all(1), torch.ones_like(ranked[:, 0])]
        tallies.index_add_(0, batch["label"], torch.stack(marks, dim=1).long())
        if model.head_config.unknown_class and (first := int(batch["index"][0])) < MAX_MESHES:
            seed_all(0, Stream.EVALUATION, first, device=device)
            meshes = make_meshes(as_float(batch["image"]), len(logits), settings.unknown)
            real_scores += logits.log_softmax(1)[:, known].tolist()
            mesh_scores += model(meshes).float().log_softmax(1)[:, known].tolist()

    tallies = ranks.total(tallies).cpu()
    top1, top5, finite, _ = (100 * count / len(images) for count in tallies.sum(0).tolist())
    require_finite(finite == 100)
    results: Results = {"split": images.address, "images": len(images), "acc": top1, "top5": top5}
    by_class = zip(model.class_names, tallies.tolist(), strict=True)
    recalls = {name: 100 * found / count for name, (found, *_, count) in by_class if count}
    results["mean_class_acc"] = fmean(recalls.values())
    if missed := [name for name, recall in recalls.items() if not recall]:
        say(f"No image of {some(missed)} is recognised.")
    if model.head_config.unknown_class:
        real, mesh = (np.concatenate(ranks.gathered(scores)) for scores in (real_scores, mesh_scores))
        results["mesh_auroc"] = 100 * float(roc_auc_score([0] * len(real) + [1] * len(mesh), np.r_[real, mesh]))
    return results
