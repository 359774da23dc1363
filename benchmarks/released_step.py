"""The adaptation step written the plain way, as the paper's release takes it. A baseline, and an oracle for tests.

One forward pass a stream, explicit attention maps, ordinary dilated convolutions, the teacher's head on both images,
and three backward passes. It shares our layers and their weights, and none of our step.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from beit_adapt.models.backbone import Block, Projection, SelfAttention
from beit_adapt.models.decoders import LevelStack, Pyramid
from beit_adapt.models.dilated import DilatedDepthwise
from beit_adapt.models.networks import Segmenter
from beit_adapt.models.products import Doubling, Patchwise, Pointwise
from beit_adapt.models.resizing import resize

THRESHOLD, MOMENTUM, DISTANCE_WEIGHT = 0.968, 0.999, 0.005


class Explicit(SelfAttention):
    def attend(self, projection: Projection) -> Tensor:
        return projection.logits().softmax(-1) @ projection.v


class Recording(SelfAttention):
    def __init__(self) -> None:
        self.projections: list[Projection] = []
        self.maps: list[Tensor] = []

    def attend(self, projection: Projection) -> Tensor:
        self.projections.append(projection)
        self.maps.append(projection.logits().softmax(-1))
        return self.maps[-1] @ projection.v


class Borrowing(SelfAttention):
    """A cross stream: queries from one recorded pass, keys and values from another."""

    def __init__(self, queries: Recording, keys: Recording) -> None:
        self.blocks = zip(queries.projections, keys.projections, strict=True)

    def projected_streams(self, tokens: Tensor) -> Tensor:
        return tokens[:0]

    def attend(self, projection: Projection) -> Tensor:
        queries, keys = next(self.blocks)
        return keys._replace(q=queries.q.detach()).logits().softmax(-1) @ keys.v


def _attention_loss(student: Recording, source: Recording, target: Recording, mask: Tensor) -> Tensor:
    losses = []
    for block, *maps in zip(student.projections, student.maps, source.maps, target.maps, strict=True):
        ours, on_source, on_target = (part[..., block.prefix :, block.prefix :].float() for part in maps)
        if block.prefix:
            ours, on_source, on_target = (part / part.sum(-1, keepdim=True) for part in (ours, on_source, on_target))
        queries = F.interpolate(mask[:, None].float(), block.query_grid).flatten(2)[..., None]
        keys = F.interpolate(mask[:, None].float(), block.key_grid).flatten(2)[..., None, :]
        guide = queries * on_source + (1 - queries) * on_target
        valid = queries * keys + (1 - queries) * (1 - keys)
        losses.append((F.kl_div(ours.log(), guide, reduction="none") * valid).mean())
    return sum(losses) / len(losses) * keys.shape[-1] / 256


class _PlainPyramid(nn.ModuleList):
    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        maps = (level.contiguous(memory_format=torch.channels_last) for level in levels)
        return [scale(level) for scale, level in zip(self, maps, strict=True)]


class _PlainStack(nn.ModuleList):
    def forward(self, levels: list[Tensor]) -> Tensor:
        embedded = (embed(level.movedim(1, 3)).movedim(3, 1) for embed, level in zip(self, levels, strict=True))
        stacked = torch.cat([resize(level, levels[0].shape[-2:]) for level in embedded], dim=1)
        return stacked.contiguous()  # in our layout, ordinary dilated convolutions would be slower still


PLAIN_LAYERS = {
    DilatedDepthwise: nn.Conv2d,
    Patchwise: nn.Conv2d,
    Pointwise: nn.Conv2d,
    Doubling: nn.ConvTranspose2d,
    Pyramid: _PlainPyramid,
    LevelStack: _PlainStack,
}


def as_released(model: Segmenter) -> Segmenter:
    """With torch's own layers, one after the other, in place of our short cuts."""
    for module in model.modules():
        module.__class__ = PLAIN_LAYERS.get(type(module), type(module))
    return model


class ReleasedStep:
    def __init__(self, student: Segmenter, things: list[int], autocast: Callable[[], torch.autocast]) -> None:
        for module in as_released(student).modules():
            if isinstance(module, Block):
                module.recompute_mlp = False
        self.student, self.things, self.autocast = student, things, autocast
        self.teacher, self.frozen = (deepcopy(student).requires_grad_(False).eval() for _ in range(2))
        for module in self.teacher.modules():
            module.training = isinstance(module, nn.BatchNorm2d)

    def _run(self, network: Segmenter, images: Tensor, rule: SelfAttention) -> tuple[Tensor, Tensor]:
        levels = network.encode(images, rule).levels
        return F.interpolate(network.decode(levels).float(), images.shape[-2:], mode="bilinear"), levels[-1]

    def _feature_distance(self, features: Tensor, source: Tensor, labels: Tensor) -> Tensor:
        one_hot = torch.stack([labels == thing for thing in self.things], dim=1).float()
        counted = F.adaptive_avg_pool2d(one_hot, features.shape[-2:]).amax(1) >= 0.75
        distances = (features.float() - self.frozen.encode(source).levels[-1].float()).norm(dim=1)
        return distances[counted].sum() / max(1, int(counted.sum()))

    def backward(self, source: Tensor, labels: Tensor, target: Tensor, mask: Tensor) -> float:
        """Leaves the gradients in the student, and returns the loss."""
        pixel_losses = partial(F.cross_entropy, ignore_index=255, reduction="none")
        teacher_source, teacher_target, on_source, on_mixed = (Recording() for _ in range(4))
        with self.autocast():
            self._run(self.teacher, source, teacher_source)
            confidence, pseudo = self._run(self.teacher, target, teacher_target)[0].softmax(1).max(1)
            weight = torch.where(mask, 1.0, (confidence >= THRESHOLD).float().mean())
            mixed, mixed_labels = torch.where(mask[:, None], source, target), torch.where(mask, labels, pseudo)

            source_logits, features = self._run(self.student, source, on_source)
            mixed_logits, _ = self._run(self.student, mixed, on_mixed)
            t2s, _ = self._run(self.student, source, Borrowing(on_mixed, on_source))
            s2t, _ = self._run(self.student, mixed, Borrowing(on_source, on_mixed))
            losses = [
                (pixel_losses(source_logits, labels) + pixel_losses(t2s, labels)).mean() / 2,
                DISTANCE_WEIGHT * self._feature_distance(features, source, labels),
                (weight * (pixel_losses(mixed_logits, mixed_labels) + pixel_losses(s2t, mixed_labels))).mean() / 2
                + _attention_loss(on_mixed, teacher_source, teacher_target, mask),
            ]
        for index, loss in enumerate(losses):
            loss.backward(retain_graph=index == 0)
        return sum(loss.item() for loss in losses)

    def follow(self) -> None:
        for average, parameter in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            average.data = MOMENTUM * average.data + (1 - MOMENTUM) * parameter.data
