"""One random crop, rendered for the model and for the tokenizer."""

import math
import random

from PIL import Image
from torch import Tensor

from beit_adapt.data.images import to_tensor

LOG_ASPECT = math.log(3 / 4)


def random_crop(image: Image.Image, min_scale: float) -> Image.Image:
    """Inception's crop of random area and aspect ratio, mirrored half the time."""
    width = height = min(image.size)  # if no draw fits
    for _ in range(10):
        area = image.width * image.height * random.uniform(min_scale, 1)
        aspect = math.exp(random.uniform(LOG_ASPECT, -LOG_ASPECT))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= image.width and 0 < down <= image.height:
            width, height = across, down
            break
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    crop = image.crop((left, top, left + width, top + height))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop


def model_view(crop: Image.Image, side: int) -> Tensor:
    return to_tensor(crop.resize((side, side), Image.Resampling.BICUBIC))


def tokenizer_view(crop: Image.Image, side: int) -> Tensor:
    return to_tensor(crop.resize((side, side), Image.Resampling.LANCZOS))
