"""Training steps, of ours and of what a user would otherwise run. Weights are random, and both get one loaded batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import repeat
from pathlib import Path
from unittest.mock import patch

import dall_e
import timm
import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.optim import create_optimizer_v2

from beit_adapt import ranks
from beit_adapt.cli import COMMANDS, run_command
from beit_adapt.console import Progress
from beit_adapt.hardware import autocast, pick_device, pick_dtype
from beit_adapt.training.engine import Engine
from beit_adapt.training.loop import Trainer
from beit_adapt.training.run_folder import RunFolder
from beit_adapt.training.signals import StopRequest
from benchmarks.released_step import ReleasedStep
from finetune.task import FinetuneTask
from pretrain.task import PretrainTask
from uda_seg.mixing import class_mix_mask
from uda_seg.task import AdaptationTask

Step = Callable[[], object]
TASKS = {"uda": AdaptationTask, "pretrain": PretrainTask, "finetune": FinetuneTask}


def flags_of(flags: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def street_flags(folder: Path, zoom: int = 1) -> dict[str, object]:
    sizes = {"source_size": [720 * zoom, 1280 * zoom], "target_size": 512 * zoom}
    return {"source": folder / "source", "target": folder / "target", "feature_distance.classes": "[car]"} | sizes


class Workload:
    """`ours` and `baseline` each set up one repeatable piece of work."""

    def __init__(self, folder: Path, command: str, flags: dict[str, object]) -> None:
        self.folder, self.device = folder, pick_device()
        self.dtype = pick_dtype("auto", self.device)
        self.autocast = partial(autocast, self.device, self.dtype)
        ranks.join(self.device)
        self.settings = COMMANDS[command].parse(command, flags_of(flags | {"out": folder / "unused"}))
        self.make_task = lambda: TASKS[command](self.settings, self.device)

    def countable(self) -> AbstractContextManager[object]:
        """Within it, the work shows each of its operators."""
        return nullcontext()


class Training(Workload):
    def __init__(self, folder: Path, command: str, flags: dict[str, object]) -> None:
        super().__init__(folder, command, flags | {"train.steps": 40_000, "train.save_minutes": 1e6})
        self.task = self.make_task()
        self.trainer = Trainer(self.task, RunFolder(self.settings), self.dtype)
        self.phase = self.task.phases()[0]
        self.trainer.begin(self.phase)
        self.batch = next(self.trainer.batches.between(0, 1))

    def countable(self) -> AbstractContextManager[object]:
        return patch.object(self.trainer, "replay", None)

    def ours(self) -> Step:
        """What the loop does between two log lines."""
        engine, progress = Engine(self.task, self.phase, self.dtype), Progress("Step", self.task.steps)
        self.settings.train.log_every = self.task.steps

        def step() -> None:
            with StopRequest() as stop:
                self.trainer.take_step(engine, self.phase, repeat(self.batch))
                self.trainer.upkeep(engine, self.phase, progress, stop)

        return step

    def without_graphs(self) -> Step:
        """Ours as it runs on several GPUs."""
        self.trainer.replay = None
        return self.ours()


class Adaptation(Training):
    def __init__(self, folder: Path, backbone: str, crop: int, everything: bool = False) -> None:
        flags = {"backbone": backbone, "crop": crop, "hrda": everything, "mic.enabled": everything}
        super().__init__(folder, "uda", street_flags(folder, 1 + everything) | flags)

    def baseline_fp32(self) -> Step:
        self.autocast = partial(autocast, self.device, torch.float32)
        return self.baseline()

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


class Pretraining(Training):
    def __init__(self, folder: Path, images: int, cached: bool = False) -> None:
        flags = {"data": folder / "photos", "tokenizer": folder, "train.micro_batch_size": images}
        if cached:
            run_command(["tokens", *flags_of(flags), "--views=1", f"--out={folder / 'tokens'}"])
            flags["tokens"] = folder / "tokens"
        super().__init__(folder, "pretrain", flags | {"train.batch_size": images})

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


class Finetuning(Training):
    def __init__(self, folder: Path, images: int, size: int) -> None:
        flags = {"data": folder / "photos", "backbone": "beit_b", "size": size, "unknown.share": 0}
        super().__init__(folder, "finetune", flags | {"train.batch_size": images, "train.micro_batch_size": images})

    def baseline(self) -> Step:
        classes = len(self.task.model.class_names)
        del self.task.model
        options = {"img_size": self.settings.size, "num_classes": classes, "drop_path_rate": 0.1}
        model = timm.create_model("beit_base_patch16_224", **options).to(self.device).train()
        optimizer = create_optimizer_v2(model, "adamw", 1e-4, 0.05, layer_decay=0.65)
        mixup = Mixup(0.8, 1.0, num_classes=classes)

        def step() -> None:
            images, targets = mixup(self.batch["image"] / 255, self.batch["label"])
            with self.autocast():
                loss = F.cross_entropy(model(images), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step
