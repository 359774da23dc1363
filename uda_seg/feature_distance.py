"""DAFormer's feature distance, which keeps what the starting backbone knew about objects."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_COVER = 0.75


def feature_distance(student: Tensor, frozen: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    """Mean L2 distance between two (batch, width, rows, columns) maps, over cells that one of `classes` mostly covers.

    With no such cell it is 0, and so is its gradient.
    """
    _, _, rows, columns = student.shape
    cover = F.adaptive_avg_pool2d((labels[:, None] == classes[:, None, None]).float(), (rows, columns))
    counted = cover.amax(1) >= MIN_COVER
    distances = torch.linalg.vector_norm(student.float() - frozen.float(), dim=1)
    return (distances * counted).sum() / counted.sum().clamp(min=1)
