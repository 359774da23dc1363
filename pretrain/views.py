"""One random crop and colour change, rendered for the model and for the tokenizer."""

import math
import random
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from beit_adapt.data.colour import apply_changes, draw_changes
from beit_adapt.data.images import to_tensor
from beit_adapt.data.loader import Batch
from beit_adapt.data.pixels import resize_pixels, to_image
from beit_adapt.models.networks import as_float
from beit_adapt.models.windows import Box, size_of
from pretrain.settings import PretrainSettings

LOG_ASPECT = math.log(3 / 4)
TORCH_HAS_LANCZOS = hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")  # 2.11 does not


def draw_box(image: Tensor, min_scale: float) -> tuple[Box, bool]:
    """Inception's crop of random area and aspect ratio, and whether to mirror it."""
    rows, columns = size_of(image)
    width = height = min(rows, columns)  # if no draw fits
    for _ in range(10):
        area = rows * columns * random.uniform(min_scale, 1)
        aspect = math.exp(random.uniform(LOG_ASPECT, -LOG_ASPECT))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= columns and 0 < down <= rows:
            width, height = across, down
            break
    left, top = random.randint(0, columns - width), random.randint(0, rows - height)
    return Box(top, left, height, width), random.random() < 0.5


def cut(image: Tensor, box: Box, mirrored: bool) -> Tensor:
    return box.cut(image).flip(-1) if mirrored else box.cut(image)


def model_view(crop: Tensor, side: int) -> Tensor:
    return resize_pixels(crop, (side, side), "bicubic")


def tokenizer_view(crop: Tensor, side: int) -> Tensor:
    if TORCH_HAS_LANCZOS:
        return resize_pixels(crop, (side, side), "lanczos")
    return to_tensor(to_image(crop).resize((side, side), Image.Resampling.LANCZOS))


class View(NamedTuple):
    box: Box
    mirrored: bool
    changes: Tensor  # of colour, which the device applies

    @staticmethod
    def draw(image: Tensor, settings: PretrainSettings) -> "View":
        return View(*draw_box(image, settings.min_crop_scale), draw_changes(settings.jitter))

    def render(self, image: Tensor, side: int, tokenizer_side: int | None = None) -> dict[str, Tensor]:
        crop = cut(image, self.box, self.mirrored)
        small = {} if tokenizer_side is None else {"small_image": tokenizer_view(crop, tokenizer_side)}
        return {"image": model_view(crop, side), "changes": self.changes} | small


def recoloured(batch: Batch) -> list[Tensor]:
    """The model's images, and the tokenizer's if the batch has them."""
    views = [as_float(batch[name]) for name in ("image", "small_image") if name in batch]
    return apply_changes(views, batch["changes"])
