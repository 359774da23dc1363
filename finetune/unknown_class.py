"""The paper's unknown class: "a random and corrupted mesh" of training images."""

import random

import torch
from torch import Tensor

from beit_adapt.data.colour import jitter
from finetune.settings import UnknownClassSettings


def _mesh(images: Tensor, pieces: int) -> Tensor:
    """A grid in which each cell is cut from a random place in a random image."""
    batch, _, side, _ = images.shape
    device = images.device
    cell = -(-side // pieces)
    pixels = torch.arange(side, device=device)
    cells = (pixels // cell)[:, None], (pixels // cell)[None]
    donors = torch.randint(batch, (pieces, pieces), device=device)[cells]
    tops, lefts = (corner[cells] for corner in torch.randint(side - cell + 1, (2, pieces, pieces), device=device))
    return images[donors, :, tops + (pixels % cell)[:, None], lefts + pixels % cell].permute(2, 0, 1)


def make_meshes(images: Tensor, count: int, settings: UnknownClassSettings) -> Tensor:
    """`count` unknown images from a (batch, 3, side, side) micro-batch in [0, 1]."""
    meshes = torch.stack([_mesh(images, random.randint(*settings.grid)) for _ in range(count)])
    meshes = jitter(meshes, settings.jitter)
    strength = settings.noise * torch.rand(count, 1, 1, 1, device=images.device)
    return (meshes + strength * torch.randn_like(meshes)).clamp(0, 1)
