"""A classifier's features for a set of images."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.data.loader import evaluation_batches
from beit_adapt.data.pixels import centre_crop, read_pixels
from beit_adapt.errors import require_finite
from beit_adapt.models.architectures import ViTConfig
from beit_adapt.models.networks import Classifier
from openset_eval.lists import Targets
from openset_eval.settings import VisdaSettings

BORDER = 2
RED = [255, 0, 0]
BATCHES_PER_CHECK = 100  # each check waits for the GPU


class View(NamedTuple):
    """The usual centre crop, at `scale` times the model's resolution."""

    scale: float = 1.0
    mirrored: bool = False

    def __call__(self, pixels: Tensor, model: Classifier) -> Tensor:
        size, shape = model.config.image_size, model.config.architecture
        assert isinstance(shape, ViTConfig)
        if self.scale != 1:
            rows, columns = (max(1, round(self.scale * side / shape.patch_size)) for side in size)
            size = rows * shape.patch_size, columns * shape.patch_size
        crop = centre_crop(pixels, size, model.head_config.crop_ratio)
        return crop.flip(2) if self.mirrored else crop


PLAIN = (View(),)
FOR_ADAPTATION = (*PLAIN, View(0.75), View(1.25, mirrored=True))


def target_image(targets: Targets, index: int) -> Tensor:
    """Without ObjectNet's red border, which a crop ratio of 1 would keep."""
    pixels = read_pixels(targets.file(index))
    if min(pixels.shape[1:]) > 2 * BORDER and pixels[:, 0, 0].tolist() == RED:
        is_red = (pixels.permute(1, 2, 0).numpy() == RED).all(2)
        is_red[BORDER:-BORDER, BORDER:-BORDER] = True
        if is_red.all():
            return pixels[:, BORDER:-BORDER, BORDER:-BORDER]
    return pixels


def logits_of(model: Classifier, features: Tensor) -> Tensor:
    """In fp32: rounded logits would tie, and ties cost AUROC."""
    with torch.autocast(features.device.type, enabled=False):
        return F.linear(features.float(), model.head.weight, model.head.bias)


def known_head(model: Classifier) -> tuple[Tensor, Tensor]:
    """The head's weight and bias, without the unknown class."""
    known = len(model.class_names)
    return model.head.weight.detach()[:known], model.head.bias.detach()[:known]


def feature_batches(
    model: Classifier,
    image: Callable[[int], Tensor],
    count: int,
    settings: VisdaSettings,
    title: str,
    views: Sequence[View] = PLAIN,
) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's share, as image indices and their (batch, views, width) features. Both stay on the device."""

    def sample(index: int) -> dict[str, object]:
        pixels = image(index)
        return {"index": index, **{str(view): view(pixels, model) for view in views}}

    batches = evaluation_batches(sample, count, settings.batch_size, settings.workers, model.device, title)
    finite = torch.ones((), dtype=torch.bool, device=model.device)
    for number, batch in enumerate(batches):
        features = torch.stack([model.embed(model.normalize(batch[str(view)])).float() for view in views], dim=1)
        finite &= features.isfinite().all()
        if number % BATCHES_PER_CHECK == 0 and not finite:
            break
        yield batch["index"], features
    require_finite(finite)
