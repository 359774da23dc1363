"""What a run leaves besides its states: scores, the report and the model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.errors import Stopped, UserError, some
from beit_adapt.hardware import fixed_weights
from beit_adapt.models.folder import weights_digest, write_folder
from beit_adapt.publishing import write_json
from beit_adapt.replaying import Replay
from beit_adapt.reports.writing import write_report
from beit_adapt.run_layout import REPORT_FILE
from beit_adapt.training.run_folder import RunFolder
from beit_adapt.training.task import Results, Task

# The report waits this long between writes, or longer where it would take over this share of the run's time.
REPORT_SECONDS, REPORT_SHARE = 30, 0.005


class Outputs:
    """Call on all ranks. The first one writes."""

    def __init__(self, task: Task, folder: RunFolder, dtype: torch.dtype, replay: Replay | None) -> None:
        self.task, self.folder, self.dtype, self.replay = task, folder, dtype, replay
        self.next_report = time.monotonic() + REPORT_SECONDS

    @contextmanager
    def evaluating(self, dtype: torch.dtype | None = None) -> Iterator[None]:
        if self.replay:
            self.replay.forget()
        self.task.model.eval()
        try:
            with fixed_weights(self.task.device, dtype or self.dtype):
                yield
        finally:
            self.task.model.train()

    def evaluate(self, step: int) -> Results:
        try:
            with self.evaluating():
                results = self.task.evaluate()
        except (UserError, Stopped):
            self.report(step, "Stopped during evaluation", with_pictures=False)
            raise
        ranks.from_first(self.folder.ownership.require)
        if figures := {name: value for name, value in results.items() if isinstance(value, float)}:
            say(f"Step {step}: " + ", ".join(f"{name} {value:.2f}" for name, value in figures.items()))
            if ranks.rank() == 0:
                self.folder.log.add_once(step, results)
        return results

    def report_is_due(self) -> bool:
        return time.monotonic() > self.next_report

    def report(self, step: int, state: str, with_pictures: bool = True) -> None:
        """The ranks do not meet here. No fault in a report may end a run."""
        if ranks.rank() > 0:
            return
        started = time.monotonic()
        try:
            if with_pictures:
                with self.evaluating():
                    self.task.draw(self.folder.path, step)
            write_report(self.folder.path, f"{state}, at step {step:,} of {self.task.steps:,}.", state == "Training")
        except Exception as error:
            say(f"Could not write the report ({type(error).__name__}: {error}).")
        self.next_report = time.monotonic() + max(REPORT_SECONDS, (time.monotonic() - started) / REPORT_SHARE)

    def divergence_advice(self, step: int) -> str:
        phase = next(phase for phase in self.task.phases() if step < phase.stop)
        remedy = f"another --out, and a lower {phase.lr_flag} or --train.precision fp32"
        if not (steps := self.folder.states.steps()):
            return f"Start again with {remedy}."
        return (
            f"To go back, add --branch_from {self.folder.states.path(steps[0])}, {remedy}. "
            f"The kept states are those of steps {some(steps)}."
        )

    def _require_sound_model(self) -> None:
        """A run can diverge in its last few steps, too late for the count of skipped steps to show it."""
        with self.evaluating(torch.float32):
            if self.task.trial_outputs().isfinite().all():
                return
        self.report(self.task.steps, "Stopped by non-finite outputs", with_pictures=False)
        advice = self.divergence_advice(self.task.steps - 1)
        raise UserError(f"The run has diverged: its outputs are not finite. {advice}")

    def write_model(self) -> None:
        """Before the last evaluation, so that neither a fault in it nor a stop can cost the model."""
        model, folder = self.task.model, self.folder

        def write() -> None:
            folder.ownership.require()
            self._require_sound_model()
            folder.states.prune(self.task.train.keep_states)  # the milestones' room may be needed
            if not folder.holds(model):
                write_folder(folder.model, model.config, model.state_dict())

        ranks.from_first(write)

    def finish(self, skipped_steps: int) -> None:
        folder, steps, weights = self.folder, self.task.steps, weights_digest(self.task.model)
        scores = ranks.from_first(lambda: folder.results_of(weights)) or self.evaluate(steps)
        results = scores | {"steps": steps, "skipped_steps": skipped_steps, "weights": weights}
        self.task.show(results)
        ranks.from_first(lambda: write_json(folder.results, results))
        ranks.from_first(lambda: self.report(steps, "Finished"))
        say(f"The model is in {folder.model}, and the report is {folder.path / REPORT_FILE}.")
