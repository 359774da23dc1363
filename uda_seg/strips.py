"""The picture of a run's progress: the same few crops each time, with their labels, pseudo-labels and predictions."""

from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from beit_adapt.data.order import Stream, seed_all
from beit_adapt.errors import DamagedImage
from beit_adapt.models.networks import Segmenter, as_float
from beit_adapt.pictures import as_picture, coloured, save_sheet
from uda_seg.domains import Domains
from uda_seg.teacher import Teacher

ROWS = 4


def _crops(domains: Domains, row: int) -> list[Tensor]:
    """A source crop and its labels, then a target crop and where it is real. With no target, the source stands in."""
    seed_all(0, Stream.EVALUATION, row)
    source, target = domains.source, domains.given_target or domains.source
    index = row * len(source) // ROWS
    labelled = domains.source_cropper.labelled(source.images[index], source.labels[index], domains.source_coding)
    return [*labelled, *domains.target_cropper.unlabelled(target.images[row * len(target) // ROWS])[:2]]


def _picture(layer: Tensor) -> Image.Image:
    return as_picture(as_float(layer)) if layer.ndim == 3 else coloured(layer.cpu().numpy())


def save_strips(path: Path, domains: Domains, student: Segmenter, teacher: Teacher | None, together: int) -> None:
    """The networks take `together` crops at a time, which training has shown to fit."""
    crops = []
    for row in range(ROWS):
        with suppress(DamagedImage):  # training reports it
            crops.append(_crops(domains, row))
    source, labels, target, real = (torch.stack(layers).to(student.device) for layers in zip(*crops, strict=True))
    columns = {"source": source, "its labels": labels, "target" if domains.given_target else "image": target}
    if teacher is not None:
        parts = zip(as_float(target).split(together), real.split(together), strict=True)
        columns["pseudo-labels"] = torch.cat([teacher(images, kept, kept).labels for images, kept in parts])
    columns["prediction"] = torch.cat([student(images).argmax(1) for images in target.split(together)])
    rows = [list(map(_picture, layers)) for layers in zip(*columns.values(), strict=True)]
    save_sheet(path, list(columns), rows, classes=student.class_names)
