"""What the feature scores need to know about the source, summed as a stream so that memory does not grow with it."""

from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.data.addresses import open_images
from beit_adapt.digests import digest
from beit_adapt.errors import UserError
from beit_adapt.files import has_suffix, require_version
from beit_adapt.models.folder import weights_digest
from beit_adapt.models.networks import Classifier
from beit_adapt.publishing import published
from openset_eval.features import feature_batches
from openset_eval.settings import VisdaSettings

FORMAT_VERSION = 1
FILE_NAME = "source_statistics.npz"
BANK_SIZE = 50_000


class SourceStatistics(NamedTuple):
    """Sums are in fp64. "Unit" features are scaled to length 1."""

    class_counts: Tensor  # (classes,)
    unit_class_sums: Tensor  # (classes, width)
    unit_products: Tensor  # (width, width)
    sums: Tensor  # (width,)
    products: Tensor  # (width, width)
    bank: Tensor  # (up to BANK_SIZE, width) features of randomly chosen images

    @staticmethod
    def empty(images: int, classes: int, width: int, device: torch.device) -> "SourceStatistics":
        shapes = (classes,), (classes, width), (width, width), (width,), (width, width)
        sums = (torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes)
        return SourceStatistics._make([*sums, torch.zeros(min(images, BANK_SIZE), width, device=device)])

    def add(self, features: Tensor, labels: Tensor, slots: Tensor) -> None:
        """`slots` come from a permutation of the images. Those that fit the bank go into it."""
        exact = features.double()
        unit = F.normalize(exact)
        self.class_counts.index_add_(0, labels, exact.new_ones(len(labels)))
        self.unit_class_sums.index_add_(0, labels, unit)
        self.unit_products.addmm_(unit.T, unit)
        self.sums.add_(exact.sum(0))
        self.products.addmm_(exact.T, exact)
        kept = slots < len(self.bank)
        self.bank[slots[kept]] = features[kept]


def _read(file: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(file) as stored:
            require_version(stored["format_version"], FORMAT_VERSION, file)
            return {name: stored[name] for name in ("model", "source", *SourceStatistics._fields)}
    except (BadZipFile, ValueError, KeyError, EOFError, TypeError):
        raise UserError(f"{file} is damaged, or is not a {FILE_NAME}.") from None


def _restore(stored: dict[str, np.ndarray], device: torch.device) -> SourceStatistics:
    return SourceStatistics._make(torch.from_numpy(stored[name]).to(device) for name in SourceStatistics._fields)


def source_statistics(model: Classifier, source: str, settings: VisdaSettings) -> SourceStatistics:
    """From a saved file, from an earlier run in the same --out, or from one pass over the source."""
    model_key = digest([weights_digest(model), model.config])
    if has_suffix(Path(source), ".npz"):
        if (stored := _read(Path(source)))["model"] != model_key:
            raise UserError(f"--source: {source} was made with another model. Give the source images.")
        return _restore(stored, model.device)

    images, file = open_images(source), settings.out / FILE_NAME
    labels = images.label_map(model.class_names)
    source_key = digest([settings.precision, labels, *images.stamps()])
    stored = _read(file) if ranks.from_first(file.exists) else {}
    if stored and stored["model"] == model_key and stored["source"] == source_key:
        say(f"Reusing {file}.")
        return _restore(stored, model.device)

    statistics = SourceStatistics.empty(len(images), len(model.class_names), model.head.in_features, model.device)
    slots = torch.from_numpy(np.random.default_rng(0).permutation(len(images))).to(model.device)
    for indices, features in feature_batches(model, images.pixels, len(images), settings, "Reading the source"):
        classes = torch.tensor([labels[images.label(index)] for index in indices.tolist()], device=model.device)
        statistics.add(features[:, 0], classes, slots[indices])
    arrays: dict[str, Any] = {name: ranks.total(part).cpu().numpy() for name, part in statistics._asdict().items()}

    def save() -> None:
        with published(file) as draft:
            np.savez(draft, format_version=FORMAT_VERSION, model=model_key, source=source_key, **arrays)

    ranks.from_first(save)
    return statistics
