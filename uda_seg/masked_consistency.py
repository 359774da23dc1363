"""MIC (Hoyer et al. 2023): the student must give an image's labels when most of it is hidden."""

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.data.masking import BlockMasker
from beit_adapt.models.backbone import Features
from beit_adapt.models.networks import Segmenter
from beit_adapt.models.vit import ViT
from beit_adapt.models.windows import size_of
from uda_seg.settings import MaskedConsistencySettings
from uda_seg.views import WholeCrop

PAPER_CELL = 32  # in the context view


def cell_side(student: Segmenter, settings: MaskedConsistencySettings) -> int:
    backbone = student.backbone
    usual = backbone.config.stride if isinstance(backbone, ViT) and settings.masking != "pixels" else PAPER_CELL
    return settings.cell or (2 * usual if student.head_config.hrda else usual)


def draw_hidden(images: Tensor, cell: int, settings: MaskedConsistencySettings) -> Tensor:
    """(batch, 1, height, width), true on hidden cells."""
    rows, columns = (-(-side // cell) for side in size_of(images))
    if settings.masking == "blocks":
        masker = BlockMasker((rows, columns), round(settings.share * rows * columns))
        cells = torch.stack(
            [torch.zeros(rows * columns, dtype=torch.bool).index_fill_(0, masker(), True) for _ in images]
        )
    else:
        cells = torch.rand(len(images), rows * columns) < settings.share
    cells = cells.view(-1, 1, rows, columns).to(images.device, non_blocking=True)
    return cells.repeat_interleave(cell, 2).repeat_interleave(cell, 3)[..., : images.shape[-2], : images.shape[-1]]


def encode_hidden(images: Tensor, hidden: Tensor, views: WholeCrop, settings: MaskedConsistencySettings) -> Features:
    """Hidden pixels get the mean colour, which is zero after normalisation. Hidden tokens become the mask token."""
    student = views.student
    if settings.masking == "pixels":
        return student.encode(views(torch.where(hidden, student.mean, images)))
    assert isinstance(student.backbone, ViT)
    masked = F.avg_pool2d(views(hidden.float()), student.backbone.config.stride, ceil_mode=True).flatten(1) >= 0.5
    return student.backbone(student.fit(views(images)), masked=masked)
