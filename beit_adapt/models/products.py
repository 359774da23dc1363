"""Convolutions whose windows do not overlap, each run as one matrix product. Weights keep torch's shapes."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from beit_adapt.models.backbone import at_autocast


def per_pixel(feature_map: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer on the channels. A channels-last map is not copied."""
    return F.linear(feature_map.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)


class Pointwise(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 1, bias=bias)

    def forward(self, feature_map: Tensor) -> Tensor:
        return per_pixel(feature_map, self.weight.flatten(1), self.bias)


class Patchwise(nn.Conv2d):
    """Rows and columns that fill no patch are left out."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__(inputs, outputs, side, stride=side)

    def forward(self, feature_map: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(feature_map)
        side = self.stride[0]
        rows, columns = (length // side for length in feature_map.shape[-2:])
        whole = at_autocast(feature_map[..., : rows * side, : columns * side])
        patches = rearrange(whole, "b c (h i) (w j) -> b h w (c i j)", i=side, j=side)
        return F.linear(patches, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def doubled(feature_map: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is (inputs, outputs, 2, 2)."""
    matrix = at_autocast(weight).permute(2, 3, 1, 0).flatten(0, 2)
    quarters = F.linear(feature_map.permute(0, 2, 3, 1), matrix, None if bias is None else bias.repeat(4))
    pixels = quarters.unflatten(3, (2, 2, -1)).transpose(2, 3)  # (batch, rows, 2, columns, 2, outputs)
    return pixels.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


class Doubling(nn.ConvTranspose2d):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 2, stride=2, bias=bias)

    def forward(self, feature_map: Tensor, output_size: list[int] | None = None) -> Tensor:
        return doubled(feature_map, self.weight, self.bias)
