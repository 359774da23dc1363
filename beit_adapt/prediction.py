"""`beit-adapt predict`: masks from a segmenter, or a table from a classifier."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from beit_adapt.console import say, track
from beit_adapt.data.images import find_images, read_image
from beit_adapt.data.loader import evaluation_batches, load_each
from beit_adapt.data.pixels import centre_crop, read_pixels
from beit_adapt.errors import UserError
from beit_adapt.files import published, spreadsheet_text
from beit_adapt.hardware import inferring, pick_workers
from beit_adapt.models.loading import load_model
from beit_adapt.models.networks import Classifier, Segmenter
from beit_adapt.models.windows import size_of
from beit_adapt.pictures import overlay
from beit_adapt.segmenting import apply_overrides, at_model_scale, segment
from beit_adapt.settings import PredictSettings

BATCH_SIZE = 32


def masks_for(model: Segmenter, paths: Sequence[Path], workers: int | None) -> Iterator[np.ndarray]:
    """Each image's class numbers, at its own size."""

    def load(path: Path) -> tuple[Tensor, tuple[int, int]]:
        image = read_pixels(path)
        return at_model_scale(image, model), size_of(image)

    for image, size in track(load_each(load, paths, pick_workers(workers, model.device)), "Predicting", len(paths)):
        yield segment(model, image.to(model.device), size).cpu().numpy()


def _write_masks(model: Segmenter, root: Path, names: list[str], settings: PredictSettings) -> None:
    apply_overrides(model, settings)
    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    shared = Counter(stems)
    for name, stem, mask in zip(
        names, stems, masks_for(model, [root / name for name in names], settings.workers), strict=True
    ):
        stem = stem if shared[stem] == 1 else name  # a.jpg and a.png must not share a mask
        with published(settings.out / f"{stem}.png") as draft:
            Image.fromarray(mask).save(draft)
        if settings.overlays:
            with published(settings.out / "overlays" / f"{stem}.jpg") as draft:
                overlay(read_image(root / name), mask).save(draft, quality=90)
    legend = ", ".join(f"{index} {name}" for index, name in enumerate(model.class_names))
    say(f"Wrote {len(names)} masks to {settings.out}. Values: {legend}.")


def _write_table(model: Classifier, root: Path, names: list[str], settings: PredictSettings) -> None:
    def sample(index: int) -> dict[str, Tensor]:
        pixels = read_pixels(root / names[index])
        return {"image": centre_crop(pixels, model.config.image_size, model.head_config.crop_ratio)}

    workers, known, unread = pick_workers(settings.workers, model.device), len(model.class_names), iter(names)
    table = settings.out / "predictions.csv"
    with published(table) as draft, draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "class", "name", "confidence"])
        for batch in evaluation_batches(sample, len(names), BATCH_SIZE, workers, model.device, "Predicting"):
            confidences, classes = torch.softmax(model(batch["image"])[:, :known].float(), dim=1).max(1)
            for confidence, index in zip(confidences.tolist(), classes.tolist(), strict=True):
                name = spreadsheet_text(model.class_names[index])
                rows.writerow([spreadsheet_text(next(unread)), index, name, f"{confidence:.4f}"])
    say(f"Wrote {len(names)} predictions to {table}.")


def run(settings: PredictSettings) -> None:
    images = settings.images
    if (images / "images").is_dir() and (images / "labels").is_dir():
        images = images / "images"
    root, names = (images, find_images(images)) if images.is_dir() else (images.parent, [images.name])
    model = load_model(str(settings.model))
    with inferring(model, settings.precision):
        if isinstance(model, Classifier):
            _write_table(model, root, names, settings)
        elif not isinstance(model, Segmenter):
            raise UserError(f"{settings.model} has no classes to predict. Give a classifier or a segmenter.")
        elif settings.out == root or (images.is_dir() and settings.out.is_relative_to(root)):
            raise UserError(
                f"--out: masks in {settings.out} would mix with the images. Choose a folder outside {root}."
            )
        elif settings.out == root.with_name("labels"):
            raise UserError(f"--out: masks in {settings.out} would replace the labels. Choose another folder.")
        else:
            _write_masks(model, root, names, settings)
