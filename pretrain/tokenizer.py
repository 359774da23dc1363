"""DALL-E's discrete VAE (Ramesh et al. 2021), on the networks of the `dall_e` package."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from dall_e import Decoder, Encoder, map_pixels, unmap_pixels
from dall_e.encoder import EncoderBlock
from dall_e.utils import Conv2d
from torch import Tensor, nn

from beit_adapt.compiling import compilable

CANDIDATES = 8
CPU_IMAGES_AT_ONCE = 2  # so that the first group's maps stay in the cache


@dataclass(frozen=True)
class TokenizerConfig:
    width: int
    blocks_per_group: int
    vocab_size: int
    code_width: int = 128
    has_decoder: bool = True
    kind: Literal["tokenizer"] = "tokenizer"


class ResidualBlock(nn.Module):
    """The package's block under the same names, with fewer passes over its maps."""

    def __init__(self, block: EncoderBlock) -> None:
        super().__init__()
        self.id_path, self.res_path, self.gain = block.id_path, block.res_path, block.post_gain
        for activation in self.res_path[2::2]:
            activation.inplace = True

    def forward(self, features: Tensor) -> Tensor:
        return torch.add(self.id_path(features), self.res_path(features), alpha=self.gain)


def _with_plain_layers(module: nn.Module) -> nn.Module:
    """The package's own convolution picks its precision by itself, and casts every input."""
    if isinstance(module, Conv2d):
        plain = nn.Conv2d(module.n_in, module.n_out, module.kw, padding=module.kw // 2, device="meta")
        plain.weight, plain.bias = module.w, module.b
        return plain
    for name, child in module.named_children():
        setattr(module, name, _with_plain_layers(child))
    return ResidualBlock(module) if isinstance(module, EncoderBlock) else module


class Tokenizer(nn.Module):
    """Takes RGB in [0, 1]. Near ties decide the token, so the last layer's verdict is always reached in fp32."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        shape = {"n_hid": config.width, "n_blk_per_group": config.blocks_per_group, "vocab_size": config.vocab_size}
        self.encoder = _with_plain_layers(Encoder(**shape).blocks)
        self.decoder = (
            _with_plain_layers(Decoder(n_init=config.code_width, **shape).blocks) if config.has_decoder else None
        )

    def fix_encoder(self, device: torch.device, dtype: torch.dtype) -> None:
        """For use under autocast at `dtype` alone, which would otherwise cast frozen weights anew in every call."""
        for group in list(self.encoder.to(device).children())[:-1]:
            group.to(dtype).to(memory_format=torch.channels_last)

    @compilable
    def features(self, mapped: Tensor) -> Tensor:
        """(batch, tokens, width): what the last layer reads."""
        features = mapped.contiguous(memory_format=torch.channels_last)
        for group in list(self.encoder.children())[:-1]:
            features = group(features)
        return features.flatten(2).mT.relu()

    def _last_layer(self) -> tuple[Tensor, Tensor]:
        weight, bias = self.encoder.get_submodule("output").parameters()
        return weight.flatten(1), bias

    def logits(self, images: Tensor) -> Tensor:
        """(batch, tokens, vocabulary)."""
        features = self.features(map_pixels(images))
        with torch.autocast(images.device.type, enabled=False):
            return F.linear(features.float(), *self._last_layer())

    @torch.no_grad()
    def forward(self, images: Tensor, positions: Tensor | None = None) -> Tensor:
        """(batch, tokens), for every token or for those at the (batch, count) indices `positions`."""
        parts = map_pixels(images).split(CPU_IMAGES_AT_ONCE if images.is_cpu else len(images))
        features, (weight, bias) = torch.cat([self.features(part) for part in parts]), self._last_layer()
        if positions is not None:
            features = features.take_along_dim(positions[..., None], dim=1)
        # The whole layer in fp32 would take as long as the rest of the encoder, so only its front runners get that.
        candidates = F.linear(features, weight, bias).topk(CANDIDATES).indices
        exact = [(weight[tokens] * features).sum(-1) + bias[tokens] for tokens in candidates.unbind(-1)]
        return candidates.take_along_dim(torch.stack(exact, dim=-1).argmax(-1, keepdim=True), dim=-1)[..., 0]

    def decode(self, codes: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """From (batch, side x side, vocabulary) weights to the location and log scale of each pixel's logit."""
        assert self.decoder is not None
        location, log_scale = self.decoder(codes.unflatten(1, (side, side)).permute(0, 3, 1, 2)).float().chunk(2, dim=1)
        return location, log_scale

    def paint(self, tokens: Tensor, side: int) -> Tensor:
        """The images that (batch, side x side) tokens stand for."""
        return unmap_pixels(self.decode(F.one_hot(tokens, self.config.vocab_size).float(), side)[0].sigmoid())
