"""One optimiser step on DeepSpeed. No other file imports it."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from beit_adapt import ranks
from beit_adapt.data.loader import Batch
from beit_adapt.errors import UserError
from beit_adapt.replaying import Replay
from beit_adapt.training.batch_norm import RunningStatistics
from beit_adapt.training.loss_scale import ScaleGuard
from beit_adapt.training.optimizer import build_optimizer
from beit_adapt.training.task import Pass, Phase, Task

MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class _NextPass(nn.Module):
    """DeepSpeed's autocast covers only its forward call, so each pass runs inside one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, passes: Iterator[Pass], terms: dict[str, Tensor]) -> Tensor | None:
        if (done := next(passes, None)) is None:
            return None
        terms |= {name: term.detach() for name, term in done.terms.items()}
        terms["loss"] = done.loss.detach() + terms.get("loss", 0)
        return done.loss


def _deepspeed_config(phase: Phase, dtype: torch.dtype) -> dict[str, Any]:
    train = phase.train
    config: dict[str, Any] = {
        "train_batch_size": train.batch_size,
        "train_micro_batch_size_per_gpu": train.micro_batch_size,
        "managed_gradient_accumulation": False,  # a step is wherever we call `step`
        "gradient_clipping": (train.clip or 0.0) if train.zero_stage else 0.0,
        "zero_optimization": {"stage": train.zero_stage, "reduce_bucket_size": 25_000_000, "overlap_comm": False},
        "timers": {"throughput": {"enabled": False}},  # it waits for the device
    }
    if dtype != torch.float32:
        # The `bf16` and `fp16` sections would cast the weights. Gradients, too, are exchanged in fp32.
        name = str(dtype).removeprefix("torch.")
        config["torch_autocast"] = {"enabled": True, "dtype": name, "lower_precision_safe_modules": []}
    return config


def _initialize(model: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # ZeRO's call, which no user can mend
    import deepspeed

    # On a CPU this op takes minutes to compile, and leaks shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed.initialize(model=_NextPass(model), optimizer=optimizer, config=config)[0]


class Engine:
    def __init__(self, task: Task, phase: Phase, dtype: torch.dtype) -> None:
        self.task, self.train = task, phase.train
        self.recorded_gradients: dict[nn.Parameter, Tensor] = {}
        self.optimizer = build_optimizer(task, phase)
        self.names = {parameter: name for name, parameter in task.model.named_parameters()}
        self.deepspeed = _initialize(task.model, self.optimizer, _deepspeed_config(phase, dtype))
        self.scaler = self.deepspeed.torch_autocast_z0_gradscaler
        self.guard = ScaleGuard(self.scaler, task.device) if self.scaler else None
        self.statistics = RunningStatistics(task.model)
        self.gradient_norm = torch.zeros((), device=task.device)
        if not self.train.zero_stage:
            self.deepspeed.enable_backward_allreduce = ranks.count() > 1
            self.optimizer.register_step_pre_hook(self._clip_or_skip)

    def _clip_or_skip(self, optimizer: Any, *_: object) -> None:
        """Fused AdamW divides gradients by `grad_scale` and skips when `found_inf` is set, without a host sync."""
        gradients = [parameter.grad for parameter in self.names if parameter.grad is not None]
        loss_scale = optimizer.grad_scale if self.scaler else torch.ones_like(self.gradient_norm)
        self.gradient_norm = nn.utils.get_total_norm(gradients, foreach=True) / loss_scale
        if self.train.clip:
            optimizer.grad_scale = loss_scale * (self.gradient_norm / self.train.clip).clamp(min=1)
        optimizer.found_inf = (~self.gradient_norm.isfinite()).float()

    def accumulate(self, batch: Batch, step: int, replay: Replay | None) -> dict[str, Tensor]:
        """Add one micro-batch's gradients, and return its terms."""
        batch, work = self.task.augment(batch, step), partial(self._take_passes, step=step)
        terms = work(batch) if replay is None else self._replay(replay, work, batch)
        self.statistics.end_micro_batch()
        if self.guard:
            self.guard.add(terms["loss"])
        return terms

    def _take_passes(self, batch: Batch, step: int) -> dict[str, Tensor]:
        passes = self.task.passes(batch, step)
        terms: dict[str, Tensor] = {}
        while (loss := self.deepspeed(passes, terms)) is not None:
            self.deepspeed.backward(loss)
        return terms

    def _replay(self, replay: Replay, work: Callable[[Batch], Batch], batch: Batch) -> dict[str, Tensor]:
        """A recording adds to the gradient tensors that it found, which DeepSpeed lets go of after each step."""
        gradients = self.recorded_gradients
        if gradients and next(iter(gradients)).grad is None:
            torch._foreach_zero_(list(gradients.values()))
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        terms = replay(work, batch)
        self.recorded_gradients = {each: each.grad for each in self.names if each.grad is not None}
        return terms

    def step(self, lr: float) -> Tensor:
        """Exchange gradients and update. Returns whether all ranks skipped the update as non-finite."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        with self.guard.correcting() if self.guard else nullcontext():
            self.deepspeed.step()
        if self.train.zero_stage:  # there DeepSpeed clips and skips
            norm = self.deepspeed.get_global_grad_norm() if self.deepspeed.was_step_applied() else torch.inf
            self.gradient_norm = torch.as_tensor(norm).to(self.gradient_norm)
        skipped = ~self.gradient_norm.isfinite()
        self.statistics.end_step(skipped)
        return skipped

    def _slots(self) -> dict[str, Tensor]:
        """What the optimiser updates, by name: whole parameters, or under ZeRO this rank's slice of each group."""
        groups = self.optimizer.param_groups
        if not self.train.zero_stage:
            return {self.names[parameter]: parameter for group in groups for parameter in group["params"]}
        return {
            f"rank{ranks.rank()}of{ranks.count()}.{index}": group["params"][0] for index, group in enumerate(groups)
        }

    def state(self) -> dict[str, Tensor]:
        """Call on all ranks. The first one's is whole."""
        tensors = {
            f"{name}.{moment}": value
            for name, slot in self._slots().items()
            for moment, value in self.optimizer.state.get(slot, {}).items()
        }
        if self.train.zero_stage:
            parts = ranks.gathered_on_first({name: tensor.cpu() for name, tensor in tensors.items()})
            tensors = {name: tensor for part in parts for name, tensor in part.items()}
        if self.scaler:
            scaler = self.scaler.state_dict()
            tensors["loss_scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]])
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, slot in self._slots().items():
            if f"{name}.step" in tensors:
                moments = {moment: tensors[f"{name}.{moment}"].to(slot.device, copy=True) for moment in MOMENTS}
                self.optimizer.state[slot] = moments
            elif self.train.zero_stage and tensors:
                saved = next(iter(tensors)).partition(".")[0].partition("of")[2]
                raise UserError(f"With --train.zero_stage {self.train.zero_stage}, this run needs its {saved} rank(s).")
        if self.scaler and "loss_scale" in tensors:
            scale, growth = tensors["loss_scale"].tolist()
            self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(growth)})
