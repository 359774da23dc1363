"""`beit-adapt predict`: masks from a segmenter, or a table from a classifier."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from more_itertools import sliced
from torch import Tensor

from beit_adapt.console import say, track
from beit_adapt.data.images import find_images
from beit_adapt.data.loader import Batch, collate, load_each, to_device
from beit_adapt.data.mask_names import images_below, without_masks
from beit_adapt.data.pixels import centre_crop, read_pixels
from beit_adapt.data.spot_check import spot_check
from beit_adapt.digests import digest
from beit_adapt.errors import DamagedImage, UserError, or_damage, require_finite, some
from beit_adapt.files import aliases
from beit_adapt.hardware import inferring, pick_workers
from beit_adapt.mask_files import plan_files
from beit_adapt.models.folder import weights_digest
from beit_adapt.models.loading import load_model
from beit_adapt.models.networks import Classifier, Segmenter
from beit_adapt.models.windows import size_of
from beit_adapt.segmenting import NO_CLASS, apply_overrides, at_model_scale, segment
from beit_adapt.settings import PredictSettings
from beit_adapt.signing import signed
from beit_adapt.spreadsheets import csv_rows, spreadsheet_path, spreadsheet_text

COLUMNS = ("path", "class", "name", "confidence")


def _refuse(faults: list[str]) -> NoReturn:
    raise UserError("\n  ".join([f"{len(faults):,} of the images have no prediction:", *faults]))


def masks_for(model: Segmenter, paths: Sequence[Path], workers: int | None) -> Iterator[np.ndarray | str]:
    """Each image's class numbers at its own size, or why it cannot be read."""

    def load(path: Path) -> tuple[Tensor, tuple[int, int]] | str:
        image = or_damage(read_pixels, path)
        return str(image) if isinstance(image, DamagedImage) else (at_model_scale(image, model), size_of(image))

    for loaded in track(load_each(load, paths, pick_workers(workers, model.device)), "Predicting", len(paths)):
        if isinstance(loaded, str):
            yield loaded
        else:
            mask = segment(model, loaded[0].to(model.device), loaded[1]).cpu().numpy()
            require_finite(mask.max() != NO_CLASS)
            yield mask


def _write_masks(model: Segmenter, root: Path, names: list[str], settings: PredictSettings) -> list[str]:
    """Returns what is wrong with each image that was left out."""
    apply_overrides(model, settings)
    if 0 < len(photos := without_masks(names)) < len(names):
        say(f"Passing over these as masks: {some(sorted(set(names) - set(photos)), 3)}.")
        names = photos
    method = digest([weights_digest(model), model.config, model.head_config, settings.precision])
    planned = zip((root / name for name in names), plan_files(names, settings.out, settings.overlays), strict=True)
    due, faults = {path: files for path, files in planned if not files.are_current(path, method)}, []
    if done := len(names) - len(due):
        say(f"{done:,} images already have this model's masks in {settings.out}.")
    if replaced := sum(bool(files.earlier) for files in due.values()):
        say(f"Replacing the earlier predictions for {replaced:,} images in {settings.out}.")
    for (path, files), mask in zip(due.items(), masks_for(model, list(due), settings.workers), strict=True):
        if isinstance(mask, str):
            faults.append(mask)
            if os.access(path, os.R_OK):  # a link to a disk that is away says nothing about its image
                files.clear()
        else:
            files.write(path, mask, method)
    legend = ", ".join(f"{index} {name}" for index, name in enumerate(model.class_names))
    say(f"Wrote {len(due) - len(faults)} masks to {settings.out}. Values: {legend}.")
    return faults


def _write_table(model: Classifier, root: Path, names: list[str], settings: PredictSettings) -> list[str]:
    """Returns what is wrong with each image that was left out."""

    def load(group: Sequence[str]) -> tuple[list[str], Batch, list[str]]:
        samples, faults = {}, []
        for name in group:
            if isinstance(pixels := or_damage(read_pixels, root / name), DamagedImage):
                faults.append(str(pixels))
            else:
                samples[name] = {"image": centre_crop(pixels, model.config.image_size, model.head_config.crop_ratio)}
        return list(samples), collate(list(samples.values())) if samples else {}, faults

    groups, table, faults = list(sliced(names, settings.batch_size)), settings.out / "predictions.csv", []
    loaded = load_each(load, groups, pick_workers(settings.workers, model.device), pin=model.device.type == "cuda")
    with signed(table), csv_rows(table, COLUMNS) as rows:
        if table.exists():
            say(f"Replacing the earlier {table}.")
        for paths, batch, new_faults in track(loaded, "Predicting", len(groups)):
            faults += new_faults
            if paths:
                rows.writerows(_rows(model, paths, to_device(batch, model.device)["image"]))
        if len(faults) == len(names):
            _refuse(faults)  # so that an earlier table stays
    say(f"Wrote {len(names) - len(faults)} predictions to {table}.")
    return faults


def _rows(model: Classifier, paths: list[str], images: Tensor) -> Iterator[list[object]]:
    confidences, classes = torch.softmax(model(images)[:, : len(model.class_names)].float(), dim=1).max(1)
    require_finite(confidences.isfinite().all())
    for path, index, confidence in zip(paths, classes.tolist(), confidences.tolist(), strict=True):
        yield [spreadsheet_path(path), index, spreadsheet_text(model.class_names[index]), f"{confidence:.4f}"]


def _require_own_place(out: Path, images: Path) -> None:
    for place in aliases(images):
        root = place if place.is_dir() else place.parent
        if root.is_relative_to(out / "overlays") or out == root or out.is_relative_to(place):
            raise UserError(f"--out: masks in {out} would mix with the images. Choose a folder outside {root}.")
        sets = [root, *(folder for folder in root.parents if folder.name == "images")]
        if any(out.is_relative_to((folder.parent / "labels").resolve()) for folder in sets):
            raise UserError(f"--out: masks in {out} would replace the labels. Choose another folder.")


def run(settings: PredictSettings) -> None:
    images = settings.images
    if (images / "images").is_dir() and (images / "labels").is_dir():
        if others := [name for name in images_below(images) if not name.startswith("images/")]:
            say(f"Taking only {images / 'images'}, and passing over {some(others, 3)}.")
        images = images / "images"
    root, names = (images, find_images(images)) if images.is_dir() else (images.parent, [images.name])
    spot_check(root, without_masks(names) or names)
    model = load_model(str(settings.model))
    with inferring(model, settings.precision):
        if isinstance(model, Classifier):
            if settings.size or settings.inference:
                raise UserError(f"--size and --inference are for a segmenter, but {settings.model} is a classifier.")
            faults = _write_table(model, root, names, settings)
        elif not isinstance(model, Segmenter):
            raise UserError(f"{settings.model} has no classes to predict. Give a classifier or a segmenter.")
        else:
            _require_own_place(settings.out, images)
            faults = _write_masks(model, root, names, settings)
    if faults:
        _refuse(faults)
