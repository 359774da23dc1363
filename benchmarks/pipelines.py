"""Work that reads files: the input pipelines on one core, scoring and evaluation."""

import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import dall_e
import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import RandomResizedCropAndInterpolation
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from beit_adapt.data.images import find_images
from beit_adapt.data.masking import BlockMasker
from beit_adapt.hardware import inferring, pick_workers
from beit_adapt.models.architectures import (
    ARCHITECTURES,
    IMAGENET_MEAN,
    IMAGENET_STD,
    ClassHeadConfig,
    ModelConfig,
    SegmentHeadConfig,
)
from beit_adapt.models.networks import Classifier, Segmenter
from beit_adapt.models.transfer import with_own_tables
from beit_adapt.training.batches import MicroBatches
from benchmarks.released_step import Explicit, as_released
from benchmarks.samples import PHOTOS, STREETS
from benchmarks.steps import Step, Workload, street_flags
from openset_eval.lists import Targets
from openset_eval.predictions import predict
from uda_seg.evaluation import evaluate
from uda_seg.layouts import LabelledSplit
from uda_seg.masks import Coding

NORMALIZED = transforms.Compose([transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])

# A GPU would finish the few drawn files before its loaders had started, so it goes through them this often.
PHOTO_PASSES, STREET_PASSES = (100, 8) if torch.cuda.is_available() else (1, 1)


def _loader(samples: Any, device: torch.device, **options: Any) -> DataLoader:
    """With as many processes as ours gets. They are forked, where this process's default is the slow spawn."""
    workers = pick_workers(None, device)
    options |= {"pin_memory": device.type == "cuda", "multiprocessing_context": "fork" if workers else None}
    return DataLoader(samples, num_workers=workers, **options)


class Input(Workload):
    """Samples as one loader process makes them."""

    def __init__(self, folder: Path, command: str, flags: dict[str, object], samples: int) -> None:
        super().__init__(folder, command, flags | {"train.batch_size": samples, "train.micro_batch_size": samples})
        torch.set_num_threads(1)

    def ours(self) -> Step:
        batches = MicroBatches(self.make_task())
        return lambda: batches.load(0)


class PretrainingInput(Input):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "pretrain", {"data": folder / "photos", "tokenizer": folder}, PHOTOS)

    def baseline(self) -> Step:
        """BEiT's Pillow pipeline. Both sides draw their masks with our code."""
        masker = BlockMasker((14, 14), self.settings.mask.count(14 * 14))
        disturbed = transforms.Compose([transforms.ColorJitter(0.4, 0.4, 0.4), transforms.RandomHorizontalFlip()])

        def views(image: Image.Image) -> tuple[torch.Tensor, ...]:
            box = RandomResizedCropAndInterpolation.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
            crop = transforms.functional.crop(disturbed(image), *box)
            small = transforms.functional.to_tensor(crop.resize((112, 112), Image.Resampling.LANCZOS))
            large = NORMALIZED(crop.resize((224, 224), Image.Resampling.BICUBIC))
            return large, dall_e.map_pixels(small[None])[0], masker()

        loader = DataLoader(ImageFolder(self.folder / "photos", views), PHOTOS)
        return lambda: list(loader)


class SegmentationInput(Input):
    def __init__(self, folder: Path) -> None:
        flags = {"backbone": "mit_b0", "rare_classes.enabled": False}
        super().__init__(folder, "uda", street_flags(folder) | flags, STREETS)

    def baseline(self) -> Step:
        def crop(path: Path, size: tuple[int, int], label: Path | None = None) -> tuple[torch.Tensor, object]:
            image = np.asarray(Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR))
            mask = label and np.asarray(Image.open(label).resize(size, Image.Resampling.NEAREST))
            for _ in range(11):
                top, left = random.randint(0, size[1] - 512), random.randint(0, size[0] - 512)
                window = np.s_[top : top + 512, left : left + 512]
                if mask is None or np.unique(mask[window], return_counts=True)[1].max() < 0.75 * 512**2:
                    break
            return NORMALIZED(image[window][:, ::-1].copy()), label and torch.tensor(mask[window]).flip(1).long()

        source, target = self.folder / "source", self.folder / "target"
        return lambda: [
            (
                crop(source / "images" / name, (1280, 720), source / "labels" / name),
                crop(target / "images" / name, (1024, 512)),
            )
            for name in find_images(source / "images")
        ]


class Scoring(Workload):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "visda", {"model": "beit_b", "list": folder / "photos"})

    def ours(self) -> Step:
        shape = replace(with_own_tables(ARCHITECTURES["beit_b"]), final_norm=False)  # as fine-tuned, and as in timm
        model = Classifier(ModelConfig(shape, (224, 224), ClassHeadConfig(), ("class",) * 1000)).eval()
        targets = Targets(self.folder / "photos", find_images(self.folder / "photos") * PHOTO_PASSES, None)
        return lambda: _inferred(model, predict, targets, self.settings)

    def baseline(self) -> Step:
        model = timm.create_model("beit_base_patch16_224").to(self.device).eval()
        images = ImageFolder(self.folder / "photos", timm.data.create_transform(224, interpolation="bicubic"))
        loader = _loader(ConcatDataset([images] * PHOTO_PASSES), self.device, batch_size=self.settings.batch_size)

        def score() -> None:
            with torch.no_grad(), self.autocast():
                for batch, _ in loader:
                    model(batch.to(self.device)).softmax(1).cpu().max(1)

        return score


class Evaluation(Workload):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "uda", street_flags(folder))
        names, head = tuple(map(str, range(19))), SegmentHeadConfig(shorter_side=512)
        self.model = Segmenter(ModelConfig(ARCHITECTURES["mit_b5"], (512, 512), head, names)).to(self.device).eval()
        self.data = LabelledSplit(folder / "target", "val")
        for files in (self.data.names, self.data.images, self.data.labels):
            files *= STREET_PASSES

    def ours(self) -> Step:
        return lambda: _inferred(self.model, evaluate, self.data, Coding.plain(self.model.class_names), None)

    def baseline(self) -> Step:
        model = as_released(self.model)

        def load(files: tuple[Path, Path]) -> tuple[torch.Tensor, np.ndarray]:
            image = Image.open(files[0]).resize((1024, 512), Image.Resampling.BILINEAR)
            return transforms.functional.to_tensor(image)[None], np.asarray(Image.open(files[1]))

        pairs = list(zip(self.data.images, self.data.labels, strict=True))
        loader = _loader(pairs, self.device, batch_size=None, collate_fn=load)

        @torch.no_grad()
        def loop() -> None:
            for inputs, truth in loader:
                with self.autocast():
                    logits = model.decode(model.encode(inputs.to(self.device), Explicit()).levels).float()
                for size in ((512, 1024), truth.shape):
                    logits = F.interpolate(logits, size, mode="bilinear")
                predicted = logits.softmax(1).argmax(1)[0].cpu().numpy()
                np.bincount(19 * truth[truth < 19].astype(int) + predicted[truth < 19], minlength=19**2)

        return loop


def _inferred(model: torch.nn.Module, function: Callable[..., object], *arguments: object) -> None:
    with inferring(model, "auto"):
        function(model, *arguments)
