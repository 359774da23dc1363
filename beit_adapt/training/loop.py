"""The one training loop."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from beit_adapt import ranks, replaying
from beit_adapt.compiling import compiling, pays_to_compile
from beit_adapt.console import Progress, say
from beit_adapt.data.loader import Batch
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.errors import Stopped, UserError
from beit_adapt.models.backbone import Backbone, Block
from beit_adapt.models.folder import load_strictly
from beit_adapt.training.batches import MicroBatches
from beit_adapt.training.engine import Engine
from beit_adapt.training.optimizer import learning_rate
from beit_adapt.training.outputs import Outputs
from beit_adapt.training.run_folder import RunFolder
from beit_adapt.training.signals import StopRequest
from beit_adapt.training.states import State
from beit_adapt.training.tally import Tally
from beit_adapt.training.task import Phase, Task


class StepAbandoned(UserError):
    """Raised on all ranks, with the weights as the last step left them."""


def _pick_replay(task: Task) -> replaying.Replay | None:
    asked = task.train.cuda_graphs
    possible = replaying.can_replay(task.device) and task.replayable and not task.train.zero_stage
    if asked and not possible:
        say("CUDA graphs are not used: they need a GPU, and no ZeRO, HRDA, random attention or tokenizer training.")
    wanted = ranks.count() == 1 if asked is None else asked
    return replaying.Replay() if wanted and possible else None


class Trainer:
    def __init__(self, task: Task, folder: RunFolder, dtype: torch.dtype) -> None:
        self.task, self.train, self.folder, self.dtype = task, task.train, folder, dtype
        self.batches = MicroBatches(task)
        self.tally = Tally(task.device)
        self.compiles = pays_to_compile(task.device, task.steps) if self.train.compile is None else self.train.compile
        self.replay = _pick_replay(task)
        self.step = self.saved_step = 0
        self.last_save = time.monotonic()
        self.outputs = Outputs(task, folder, dtype, self.replay)

    def run(self, saved: State | None, stop: StopRequest) -> None:
        self.step = self.saved_step = saved.step if saved else 0
        if self.step < self.task.steps:
            self.outputs.report(self.step, "Training", with_pictures=False)  # so that there is a current page
        with Progress("Step", self.task.steps, self.step) as progress:
            for phase in self.task.phases():
                self.begin(phase)
                if self.step > phase.stop:
                    continue
                engine = self.restore(phase, saved) if saved else Engine(self.task, phase, self.dtype)
                if saved:
                    self.run_missed_evaluation(stop)
                saved = None
                batches = self.batches.between(self.step, phase.stop)
                with closing(batches), self.saving_on_faults(engine, phase, stop):
                    while self.step < phase.stop:
                        self.take_step(engine, phase, stop.watching(batches))
                        self.upkeep(engine, phase, progress, stop)
                        progress.advance()

    def begin(self, phase: Phase) -> None:
        if self.replay:
            self.replay.forget()
        self.batch: Batch = {}
        seed_all(self.train.seed, Stream.WEIGHTS, phase.stop)
        self.task.begin(phase)
        recompute = self.task.usual_recompute if self.train.recompute == "auto" else self.train.recompute
        for module in self.task.modules().values():
            for part in module.to(self.task.device).modules():
                if isinstance(part, Backbone):
                    part.recompute = recompute == "blocks"
                elif isinstance(part, Block):
                    part.recompute_mlp = recompute == "mlp"
        self.task.model.train()

    def accumulate(self, engine: Engine, batches: Iterator[Batch]) -> None:
        """If any rank cannot get its data, all of them learn of it before they update the weights."""
        cause = None
        for _ in range(self.train.micro_batches_per_rank(ranks.count())):
            try:
                self.batch = self.batch if cause else next(batches)
            except (UserError, Stopped) as error:
                cause = str(error)
                if not self.train.zero_stage or ranks.count() == 1:
                    break
                # ZeRO exchanges gradients in every backward pass, so this rank keeps up on its last batch.
                if not self.batch:  # the phase has just begun, and there is nothing to save
                    raise
            # ZeRO 2 sums gradients in the order that they arrive, which differs between compiled and plain code.
            with compiling(self.compiles, may_fall_back=self.train.zero_stage < 2):
                self.tally.add(engine.accumulate(self.batch, self.step, self.replay))
        if ranks.on_any([cause is not None])[0]:
            raise StepAbandoned(next(filter(None, ranks.gathered(cause))))

    def take_step(self, engine: Engine, phase: Phase, batches: Iterator[Batch]) -> None:
        self.accumulate(engine, batches)
        skipped = engine.step(learning_rate(self.step, phase))
        self.tally.count_step(skipped)
        self.tally.add({"gradient_norm": engine.gradient_norm})
        if engine.guard:
            self.tally.add({"loss_scale": engine.guard.scale()})
        self.task.after_step(self.step)
        self.step += 1

    @contextmanager
    def saving_on_faults(self, engine: Engine, phase: Phase, stop: StopRequest) -> Iterator[None]:
        try:
            yield
        except StepAbandoned as fault:
            ranks.from_first(self.folder.ownership.require)
            if self.step > max(self.saved_step, phase.start):
                self.save(engine)
            self.outputs.report(self.step, "Stopped by a fault in the data", with_pictures=False)
            outcome = Stopped if ranks.on_any([bool(stop)])[0] else UserError
            raise outcome(f"{fault}\nThe same command continues the run from step {self.saved_step}.") from None

    def evaluation_is_due(self) -> bool:
        every = self.train.eval_every
        return every is not None and self.step % every == 0 and self.step < self.task.steps

    def run_missed_evaluation(self, stop: StopRequest) -> None:
        """A stop can come between a save and its evaluation."""
        if self.evaluation_is_due() and not ranks.from_first(lambda: self.folder.log.has_scores(self.step)):
            with stop.interruptible():
                self.outputs.evaluate(self.step)

    def upkeep(self, engine: Engine, phase: Phase, progress: Progress, stop: StopRequest) -> None:
        """Log, evaluate, save and stop, as each falls due. All ranks decide alike."""
        train, last = self.train, self.step == self.task.steps
        overdue = time.monotonic() - self.last_save > 60 * train.save_minutes
        stopping, overdue = ranks.on_any([bool(stop), overdue])
        evaluating = self.evaluation_is_due()
        saving = stopping or overdue or evaluating or self.step == phase.stop or self.step % train.save_every == 0
        logs = saving or self.step % train.log_every == 0
        if logs:
            ranks.from_first(self.folder.ownership.require)
            progress.note = self.log(phase)
        saved = saving and self.save(engine)
        if stopping:
            self.outputs.report(self.step, "Stopped", with_pictures=False)  # the grace period may be nearly over
            outcome = "was saved" if saved else "could not be saved"
            raise Stopped(f"Stopped at step {self.step}, which {outcome}. The same command continues the run.")
        if evaluating:
            with stop.interruptible():
                self.outputs.evaluate(self.step)
        if evaluating or (logs and not last and self.outputs.report_is_due()):
            self.outputs.report(self.step, "Training")

    def log(self, phase: Phase) -> str:
        terms = self.task.review(self.tally.averages())
        skipped = int(self.tally.skipped)
        if ranks.rank() == 0:
            self.folder.log.add(
                self.step, terms | {"lr": learning_rate(self.step - 1, phase), "skipped_steps": skipped}
            )
        if (streak := int(self.tally.longest_streak)) >= min(self.train.max_skipped_steps, self.task.steps):
            self.outputs.report(self.step, "Stopped by non-finite gradients", with_pictures=False)
            raise UserError(
                f"{streak} steps in a row had non-finite gradients, so the run stops at step {self.step}. None of them "
                f"changed the weights. {self.outputs.divergence_advice(self.step - 1)}"
            )
        loss = "not finite" if terms["loss"] is None else f"{terms['loss']:.4g}"
        return f"loss {loss}" + (f", {skipped} steps skipped" if skipped else "")

    def save(self, engine: Engine) -> bool:
        parts = {name: module.state_dict() for name, module in self.task.modules().items()}
        parts |= {"optimizer": engine.state(), "loop": {"skipped": self.tally.skipped}}
        state = State(self.step, self.task.data_identity, parts)
        states, train = self.folder.states, self.train
        if saved := ranks.from_first(lambda: states.save(state)):
            ranks.from_first(lambda: states.prune(train.keep_states, train.keep_milestones, self.task.steps))
            self.saved_step = self.step
        self.last_save = time.monotonic()
        return saved

    def restore(self, phase: Phase, saved: State) -> Engine:
        for name, module in self.task.modules().items():
            load_strictly(module, saved.parts[name], f"The state of step {saved.step}")
        engine = Engine(self.task, phase, self.dtype)
        engine.load_state(saved.parts.get("optimizer", {}))
        self.tally.skipped = saved.parts["loop"]["skipped"].to(self.task.device, copy=True)
        saved.parts.clear()  # frees the memory
        finished = saved.step == self.task.steps
        say(
            "This run has taken all its steps, so nothing is trained."
            if finished
            else f"Resuming from step {saved.step}."
        )
        return engine
