"""One forward pass over a set of images."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.data.loader import evaluation_batches
from beit_adapt.data.pixels import centre_crop, read_pixels
from beit_adapt.errors import UserError
from beit_adapt.hardware import pick_workers
from beit_adapt.models.networks import Classifier
from openset_eval.lists import Targets
from openset_eval.settings import VisdaSettings

BORDER = 2
RED = [255, 0, 0]
BATCHES_PER_CHECK = 100  # each check waits for the GPU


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
    model: Classifier, image: Callable[[int], Tensor], count: int, settings: VisdaSettings, title: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's share, as image indices and their (batch, width) features. Both stay on the device."""

    def sample(index: int) -> dict[str, object]:
        return {
            "image": centre_crop(image(index), model.config.image_size, model.head_config.crop_ratio),
            "index": index,
        }

    workers = pick_workers(settings.workers, model.device)
    batches = evaluation_batches(sample, count, settings.batch_size, workers, model.device, title)
    finite = torch.ones((), dtype=torch.bool, device=model.device)
    for number, batch in enumerate(batches):
        features = model.embed(model.normalize(batch["image"])).float()
        finite &= features.isfinite().all()
        if number % BATCHES_PER_CHECK == 0 and not finite:
            break
        yield batch["index"], features
    if not finite:
        raise UserError("The model's features are not finite. Check its weights, or try --precision fp32.")
