"""One random crop and colour change, rendered for the model and for the tokenizer."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from beit_adapt.data.colour import apply_changes, draw_changes
from beit_adapt.data.images import to_tensor
from beit_adapt.data.loader import Batch
from beit_adapt.models.networks import as_float
from beit_adapt.models.windows import Box
from pretrain.settings import PretrainSettings

LOG_ASPECT = math.log(3 / 4)
TORCH_HAS_LANCZOS = hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")  # 2.11 does not


def draw_box(image: Image.Image, min_scale: float) -> tuple[Box, bool]:
    """Inception's crop of random area and aspect ratio, and whether to mirror it."""
    width = height = min(image.size)  # if no draw fits
    for _ in range(10):
        area = image.width * image.height * random.uniform(min_scale, 1)
        aspect = math.exp(random.uniform(LOG_ASPECT, -LOG_ASPECT))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= image.width and 0 < down <= image.height:
            width, height = across, down
            break
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    return Box(top, left, height, width), random.random() < 0.5


def cut(image: Image.Image, box: Box, mirrored: bool) -> Tensor:
    crop = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    return to_tensor(crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else crop)


def model_view(crop: Tensor, side: int) -> Tensor:
    """On uint8, torch has Pillow's filters at four times its speed."""
    return F.interpolate(crop[None], (side, side), mode="bicubic", antialias=True)[0]


def tokenizer_view(crop: Tensor, side: int) -> Tensor:
    if TORCH_HAS_LANCZOS:
        return F.interpolate(crop[None], (side, side), mode="lanczos", antialias=True)[0]
    return to_tensor(Image.fromarray(crop.permute(1, 2, 0).numpy()).resize((side, side), Image.Resampling.LANCZOS))


class View(NamedTuple):
    box: Box
    mirrored: bool
    changes: Tensor  # of colour, which the device applies

    @staticmethod
    def draw(image: Image.Image, settings: PretrainSettings) -> "View":
        return View(*draw_box(image, settings.min_crop_scale), draw_changes(settings.jitter))

    def render(self, image: Image.Image, side: int, tokenizer_side: int | None = None) -> dict[str, Tensor]:
        crop = cut(image, self.box, self.mirrored)
        small = {} if tokenizer_side is None else {"small_image": tokenizer_view(crop, tokenizer_side)}
        return {"image": model_view(crop, side), "changes": self.changes} | small


def recoloured(batch: Batch) -> list[Tensor]:
    """The model's images, and the tokenizer's if the batch has them."""
    views = [as_float(batch[name]) for name in ("image", "small_image") if name in batch]
    return apply_changes(views, batch["changes"])
