"""The class sets that published models and data sets share."""

import re
from collections.abc import Sequence
from functools import cache

CITYSCAPES_CLASSES = (
    *("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign", "vegetation"),
    *("terrain", "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
)


@cache
def imagenet_wnids() -> tuple[str, ...]:
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo("imagenet-1k").label_names())


def is_wnid(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name) is not None


def class_indices(model_classes: Sequence[str]) -> dict[str, int]:
    """A model's index for each folder name. ImageNet folders keep their rank among all 1,000, whichever are there."""
    indices = {name: index for index, name in enumerate(model_classes)}
    if len(model_classes) == 1000 and not is_wnid(model_classes[0]):
        return {wnid: index for index, wnid in enumerate(imagenet_wnids())} | indices
    return indices
