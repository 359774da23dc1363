"""Top-1 and top-5 accuracy, and whether the unknown class has been learnt."""

from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.data.image_sets import ImageSet
from beit_adapt.data.loader import evaluation_batches
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.data.pixels import centre_crop
from beit_adapt.errors import require_finite, some
from beit_adapt.hardware import pick_workers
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

    hits = torch.zeros(3, dtype=torch.int64, device=device)
    by_class = torch.zeros(known, 2, dtype=torch.int64, device=device)  # hits and images
    real_scores: list[float] = []
    mesh_scores: list[float] = []
    size, workers = settings.train.micro_batch_size, pick_workers(settings.train.workers, device)
    for batch in evaluation_batches(sample, len(images), size, workers, device, "Evaluating"):
        logits = model(batch["image"]).float()
        ranked = logits[:, :known].topk(min(5, known)).indices == batch["label"][:, None]
        hits += torch.stack([ranked[:, 0].sum(), ranked.sum(), logits.isfinite().all(1).sum()])
        by_class.index_add_(0, batch["label"], F.pad(ranked[:, :1].long(), (0, 1), value=1))
        if model.head_config.unknown_class and (first := int(batch["index"][0])) < MAX_MESHES:
            seed_all(0, Stream.EVALUATION, first, device=device)
            meshes = make_meshes(as_float(batch["image"]), len(logits), settings.unknown)
            real_scores += logits.log_softmax(1)[:, known].tolist()
            mesh_scores += model(meshes).float().log_softmax(1)[:, known].tolist()

    top1, top5, finite = (100 * count / len(images) for count in ranks.total(hits).tolist())
    require_finite(finite == 100)
    results: Results = {"split": images.address, "images": len(images), "acc": top1, "top5": top5}
    tallies = zip(model.class_names, ranks.total(by_class).tolist(), strict=True)
    recalls = {name: 100 * found / count for name, (found, count) in tallies if count}
    results["mean_class_acc"] = fmean(recalls.values())
    if missed := [name for name, recall in recalls.items() if not recall]:
        say(f"No image of {some(missed)} is recognised.")
    if model.head_config.unknown_class:
        real, mesh = (np.concatenate(ranks.gathered(scores)) for scores in (real_scores, mesh_scores))
        results["mesh_auroc"] = 100 * float(roc_auc_score([0] * len(real) + [1] * len(mesh), np.r_[real, mesh]))
    return results
