"""Drawing the images of rare classes more often, so that a classifier cannot do well by never naming them."""

import numpy as np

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
