"""Drawing the images of rare classes more often, so that a classifier cannot do well by never naming them."""

import numpy as np

from beit_adapt.checks import is_url
from beit_adapt.console import say
from beit_adapt.data.image_sets import ImageSet
from beit_adapt.data.order import SampleOrder

MAX_REPEATS = 20  # or a class of one stray image would fill half of every batch


class BalancedOrder(SampleOrder):
    """Each image is repeated as often as its class fits into the largest one."""

    def __init__(self, labels: np.ndarray, seed: int) -> None:
        sizes = np.bincount(labels)[labels]
        self.images = np.arange(len(labels)).repeat(np.minimum(sizes.max() // sizes, MAX_REPEATS))
        super().__init__([len(self.images)], seed)

    def __getitem__(self, position: int) -> int:
        return int(self.images[super().__getitem__(position)])


def balanced_order(images: ImageSet, seed: int) -> SampleOrder:
    """Where nothing is repeated, the set keeps its own order, which reads few shards at a time."""
    if is_url(images.address):
        say("Classes behind a URL are not balanced, since counting them would download every shard.")
        return images.order(seed)
    order = BalancedOrder(np.fromiter(map(images.label, range(len(images))), int), seed)
    return order if order.length > len(images) else images.order(seed)
