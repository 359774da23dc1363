"""What `speed.py` times. Each workload builds one repeatable step, for our code or for what a user would otherwise run.

Weights are random, and the batch is loaded once beforehand on both sides.
"""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from pathlib import Path

import dall_e
import timm
import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.optim import create_optimizer_v2

from beit_adapt import ranks
from beit_adapt.cli import COMMANDS
from beit_adapt.hardware import autocast, pick_device, pick_dtype
from beit_adapt.training.engine import Engine
from beit_adapt.training.loop import Trainer
from beit_adapt.training.run_folder import RunFolder
from benchmarks.released_step import ReleasedStep
from finetune.task import FinetuneTask
from pretrain.task import PretrainTask
from uda_seg.mixing import class_mix_mask
from uda_seg.task import AdaptationTask

Step = Callable[[], object]
TASKS = {"uda": AdaptationTask, "pretrain": PretrainTask, "finetune": FinetuneTask}


class Workload:
    """Holds our real trainer, set up by a command line."""

    def __init__(self, command: str, flags: dict[str, object], folder: Path) -> None:
        self.folder, self.device = folder, pick_device()
        self.dtype = pick_dtype("auto", self.device)
        self.autocast = partial(autocast, self.device, self.dtype)
        ranks.join(self.device)
        arguments = [f"--{name}={value}" for name, value in (flags | {"out": folder / "unused"}).items()]
        self.settings = COMMANDS[command].parse(command, arguments)
        self.task = TASKS[command](self.settings, self.device)
        self.trainer = Trainer(self.task, RunFolder(self.settings), self.dtype)
        self.phase = self.task.phases()[0]
        self.trainer.begin(self.phase)
        self.batch = next(self.trainer.batches.between(0, 1))

    def ours(self) -> Step:
        engine = Engine(self.task, self.phase, self.dtype)
        return partial(self.trainer.take_step, engine, self.phase, repeat(self.batch))

    def baseline(self) -> Step:
        raise NotImplementedError


class Adaptation(Workload):
    def __init__(self, folder: Path, backbone: str, crop: int) -> None:
        scenes = folder / "world/scenes"
        data = {"source": scenes / "day", "target": scenes / "dusk", "source_size": crop, "classes": folder / "19.txt"}
        super().__init__(
            "uda", data | {"backbone": backbone, "crop": crop, "feature_distance.classes": "[car]"}, folder
        )

    def baseline(self) -> Step:
        student = self.task.model
        del self.task.step  # our teacher and frozen encoder must not count as the baseline's memory
        released = ReleasedStep(student, [student.class_names.index("car")], self.autocast)
        optimizer = torch.optim.AdamW(student.parameters(), 6e-5)
        source, target, labels = self.batch["source"] / 255, self.batch["target"] / 255, self.batch["labels"].long()

        def step() -> None:
            released.follow()
            released.backward(source, labels, target, class_mix_mask(labels))
            optimizer.step()
            optimizer.zero_grad()

        return step


class Pretraining(Workload):
    def __init__(self, folder: Path, images: int) -> None:
        batch = {"train.batch_size": images, "train.micro_batch_size": images}
        super().__init__("pretrain", {"data": folder / "world/unlabelled", "tokenizer": folder} | batch, folder)

    def baseline(self) -> Step:
        from transformers import BeitConfig, BeitForMaskedImageModeling

        del self.task.model, self.task.tokenizer
        config = BeitConfig(use_mask_token=True, use_shared_relative_position_bias=True, drop_path_rate=0.1)
        model, encoder = BeitForMaskedImageModeling(config).to(self.device).train(), dall_e.Encoder(device=self.device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        images, small = self.batch["image"].contiguous() / 255, self.batch["small_image"].contiguous() / 255
        masked = torch.zeros(len(images), 196, dtype=torch.bool, device=self.device).scatter(
            1, self.batch["positions"], True
        )

        def step() -> None:
            with self.autocast():
                with torch.no_grad():
                    tokens = encoder(dall_e.map_pixels(small)).argmax(1).flatten(1)
                loss = model(images, bool_masked_pos=masked, labels=tokens[masked]).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0)
            optimizer.step()
            optimizer.zero_grad()

        return step


class Finetuning(Workload):
    def __init__(self, folder: Path, images: int, size: int) -> None:
        flags = {"data": folder / "world/objects/day", "backbone": "beit_b", "size": size, "unknown.share": 0}
        super().__init__("finetune", flags | {"train.batch_size": images, "train.micro_batch_size": images}, folder)

    def baseline(self) -> Step:
        classes = len(self.task.model.class_names)
        del self.task.model
        options = {"img_size": self.settings.size, "num_classes": classes, "drop_path_rate": 0.1}
        model = timm.create_model("beit_base_patch16_224", **options).to(self.device).train()
        optimizer, mixup = (
            create_optimizer_v2(model, "adamw", 1e-4, 0.05, layer_decay=0.65),
            Mixup(0.8, 1.0, num_classes=classes),
        )

        def step() -> None:
            images, targets = mixup(self.batch["image"] / 255, self.batch["label"])
            with self.autocast():
                loss = F.cross_entropy(model(images), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step


def workloads(on_gpu: bool) -> dict[str, Callable[[Path], Workload]]:
    images = 64 if on_gpu else 16
    adaptations = {
        f"cdac_{backbone}_{crop}": partial(Adaptation, backbone=backbone, crop=crop)
        for backbone in ("mit_b5", "beit_b")
        for crop in (256, 512)
    }
    return adaptations | {
        "pretrain_beit_b": partial(Pretraining, images=images),
        "finetune_224": partial(Finetuning, images=images, size=224),
        "finetune_384": partial(Finetuning, images=images // 4, size=384),
    }
