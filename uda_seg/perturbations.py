"""Table 5's baselines, which disturb attention without looking at the other domain."""

import math
import random

import torch
from torch import Tensor

from beit_adapt.models.backbone import Projection, SelfAttention
from beit_adapt.models.resizing import resize


class RandomAttention(SelfAttention):
    """Averages each map with the softmax of smooth noise."""

    def __init__(self) -> None:
        self.coarseness = random.choice((2, 4, 8))  # drawn here, since recomputation does not replay `random`

    def attend(self, projection: Projection) -> Tensor:
        batch, heads, queries, _ = projection.q.shape
        keys = projection.k.shape[2]
        coarse = [math.ceil(side / self.coarseness) for side in (queries, keys)]
        noise = resize(torch.randn(batch, heads, *coarse, device=projection.q.device), (queries, keys))
        return (super().attend(projection) + noise.softmax(-1).to(projection.v.dtype) @ projection.v) / 2


class UniformAttention(SelfAttention):
    """Context broadcasting: averages each MLP output with its mean over tokens."""

    def mlp_output(self, tokens: Tensor) -> Tensor:
        return (tokens + tokens.mean(1, keepdim=True)) / 2


PERTURBATIONS = {"none": SelfAttention, "random": RandomAttention, "uniform": UniformAttention}
