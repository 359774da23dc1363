"""DALL-E's discrete VAE (Ramesh et al. 2021), on the networks of the `dall_e` package."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from dall_e import Decoder, Encoder, map_pixels, unmap_pixels
from dall_e.utils import Conv2d
from torch import Tensor, nn


@dataclass(frozen=True)
class TokenizerConfig:
    width: int
    blocks_per_group: int
    vocab_size: int
    code_width: int = 128
    has_decoder: bool = True
    kind: Literal["tokenizer"] = "tokenizer"


def _with_plain_convolutions(module: nn.Module) -> nn.Module:
    """The package's own convolution picks its precision by itself, and casts every input."""
    if isinstance(module, Conv2d):
        plain = nn.Conv2d(module.n_in, module.n_out, module.kw, padding="same", device="meta")
        plain.weight, plain.bias = module.w, module.b
        return plain
    for name, child in module.named_children():
        setattr(module, name, _with_plain_convolutions(child))
    return module


class Tokenizer(nn.Module):
    """Takes RGB in [0, 1]. Its last layer always runs in fp32, because near ties decide the token."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        shape = {"n_hid": config.width, "n_blk_per_group": config.blocks_per_group, "vocab_size": config.vocab_size}
        self.encoder = _with_plain_convolutions(Encoder(**shape).blocks)
        self.decoder = (
            _with_plain_convolutions(Decoder(n_init=config.code_width, **shape).blocks) if config.has_decoder else None
        )

    def logits(self, images: Tensor, positions: Tensor | None = None) -> Tensor:
        """(batch, tokens, vocabulary), for every token or for those at the (batch, count) indices `positions`."""
        *trunk, output = self.encoder.children()
        features = map_pixels(images).contiguous(memory_format=torch.channels_last)
        for group in trunk:
            features = group(features)
        features = features.flatten(2).mT
        if positions is not None:
            features = features.take_along_dim(positions[..., None], dim=1)
        weight, bias = output.parameters()
        with torch.autocast(images.device.type, enabled=False):
            return F.linear(features.relu().float(), weight.flatten(1), bias)

    @torch.no_grad()
    def forward(self, images: Tensor, positions: Tensor | None = None) -> Tensor:
        return self.logits(images, positions).argmax(-1)

    def decode(self, codes: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """From (batch, side x side, vocabulary) weights to the location and log scale of each pixel's logit."""
        assert self.decoder is not None
        location, log_scale = self.decoder(codes.unflatten(1, (side, side)).permute(0, 3, 1, 2)).float().chunk(2, dim=1)
        return location, log_scale

    def paint(self, tokens: Tensor, side: int) -> Tensor:
        """The images that (batch, side x side) tokens stand for."""
        return unmap_pixels(self.decode(F.one_hot(tokens, self.config.vocab_size).float(), side)[0].sigmoid())
