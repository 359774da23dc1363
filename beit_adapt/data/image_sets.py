"""Sets of images with optional class labels, read by index."""

import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from beit_adapt.cache import Arrays, cached_arrays
from beit_adapt.data.class_sets import class_indices
from beit_adapt.data.images import find_images, is_clutter, read_image
from beit_adapt.data.loader import read_all
from beit_adapt.data.mask_names import refuse_masks
from beit_adapt.data.order import SampleOrder
from beit_adapt.data.pixels import read_pixels
from beit_adapt.data.spot_check import spot_check
from beit_adapt.digests import digest, file_stamp
from beit_adapt.errors import UserError, some

NO_LABEL = -1


def require_readable(pixels: Callable[[int], Tensor], count: int, stamps: Iterable[object]) -> None:
    """For a set that is scored. It can leave no image out, and a fault should show before training, not after."""

    def read() -> Arrays:
        return {"heights": np.array(list(read_all(lambda at: pixels(at).shape[1], count, "Checking")))}

    cached_arrays("readable", stamps, read)


class ImageSet(ABC):
    address: str
    layout: str
    class_names: tuple[str, ...]
    """Empty if the set has no labels."""
    identity: str
    """Changes when samples are added, removed or renamed."""

    @abstractmethod
    def __len__(self) -> int: ...

    def order(self, seed: int) -> SampleOrder:
        return SampleOrder([len(self)], seed)

    @abstractmethod
    def source(self, index: int) -> Path | bytes:
        """The image's file, or its content."""

    def image(self, index: int) -> Image.Image:
        return read_image(self.source(index), self.name(index))

    def pixels(self, index: int) -> Tensor:
        return read_pixels(self.source(index), self.name(index))

    @abstractmethod
    def name(self, index: int) -> str:
        """For messages."""

    @abstractmethod
    def label_or_none(self, index: int) -> int:
        """NO_LABEL where the sample has no class."""

    def label(self, index: int) -> int:
        if not 0 <= (label := self.label_or_none(index)) < len(self.class_names):
            raise UserError(f"{self.name(index)} has none of the set's classes. In a shard, that is its .cls member.")
        return label

    @abstractmethod
    def require_labels(self) -> None:
        """Raise unless every sample has a class."""

    @abstractmethod
    def stamps(self) -> list[object]:
        """Changes when any file does; a key for caches."""

    def require_readable(self) -> None:
        require_readable(self.pixels, len(self), self.stamps())

    def empty_folders(self) -> list[str]:
        """Classes that are left out, because they have no image."""
        return []

    def label_map(self, model_classes: Sequence[str]) -> list[int]:
        """The model's index for each of this set's classes."""
        self.require_labels()
        indices = class_indices(model_classes)
        if self.class_names == numbered(len(self.class_names)) and not any(map(str.isdecimal, model_classes)):
            indices = {name: int(name) for name in numbered(len(model_classes))}
        if strangers := [name for name in self.class_names if name not in indices]:
            raise UserError(
                f"{self.address} has classes that the model lacks: {some(strangers)}. It knows {some(model_classes)}."
            )
        return [indices[name] for name in self.class_names]


def numbered(count: int) -> tuple[str, ...]:
    """Names for classes that have only numbers."""
    return tuple(str(index) for index in range(count))


def class_folder(name: str) -> str:
    """macOS stores accents decomposed, and the same class must have the same name everywhere."""
    return unicodedata.normalize("NFC", name.partition("/")[0]) if "/" in name else ""


class FolderImages(ImageSet):
    """Images below a folder. Its sub-folders are the classes, sorted by name or, if all are numbers, by value."""

    layout = "an image folder"

    def __init__(self, root: Path) -> None:
        self.root, self.address = root, str(root)
        names = find_images(root)
        refuse_masks(root, names)
        spot_check(root, names)
        folders = [class_folder(name) for name in names]
        classes = sorted(set(folders) - {""})
        self.class_names = tuple(sorted(classes, key=int) if all(map(str.isdecimal, classes)) else classes)
        indices = {name: index for index, name in enumerate(self.class_names)}
        # Arrays, because loader processes would slowly copy a list's pages by counting references.
        self.names = np.array(names)
        self.labels = np.array([indices.get(folder, NO_LABEL) for folder in folders])
        self.identity = digest(names)

    def __len__(self) -> int:
        return len(self.names)

    def source(self, index: int) -> Path:
        return self.root / self.names[index]

    def name(self, index: int) -> str:
        return str(self.source(index))

    def label_or_none(self, index: int) -> int:
        return int(self.labels[index])

    def require_labels(self) -> None:
        if len(loose := self.names[self.labels == NO_LABEL]):
            raise UserError(
                f"{self.root} needs one sub-folder a class, but these images lie in none: {some(loose, 3)}."
            )

    def empty_folders(self) -> list[str]:
        folders = {class_folder(f"{entry.name}/") for entry in os.scandir(self.root) if entry.is_dir()}
        return sorted(name for name in folders - set(self.class_names) if not is_clutter(name))

    def stamps(self) -> list[object]:
        return [file_stamp(self.source(index)) for index in range(len(self))]
