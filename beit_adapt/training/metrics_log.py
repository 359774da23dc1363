"""A run's log: metrics.jsonl, and the same figures for TensorBoard."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from beit_adapt.console import say
from beit_adapt.publishing import published

METRICS_FILE = "metrics.jsonl"


def flatten(nested: dict[str, Any], joint: str = ".", prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, joint, prefix + key + joint) if isinstance(value, dict) else {prefix + key: value}
    return flat


def read_log(path: Path) -> list[dict[str, Any]]:
    """Without the lines that a kill or a full disk cut short."""
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            lines.append(json.loads(line))
    return lines


def is_evaluation(line: dict[str, Any]) -> bool:
    return "loss" not in line


class MetricsLog:
    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_FILE
        self.events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"

    def _append_events(self, *events: dict[str, Any]) -> None:
        """torch's SummaryWriter writes from a thread, which a full disk ends and loader processes would inherit."""
        self.events.parent.mkdir(exist_ok=True)
        with self.events.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, since those steps will be taken again."""
        with published(self.path) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in read_log(self.path) if line["step"] <= step))
        restart = {"step": step + 1, "session_log": SessionLog(status=SessionLog.START)}
        self._append_events({"file_version": "brain.Event:2"}, restart)

    def has_scores(self, step: int) -> bool:
        return any(line["step"] == step and is_evaluation(line) for line in read_log(self.path))

    def add_once(self, step: int, values: dict[str, Any]) -> None:
        """A finished run is scored again with each start."""
        if json.loads(json.dumps({"step": step, **values})) not in read_log(self.path):
            self.add(step, values)

    def add(self, step: int, values: dict[str, Any]) -> None:
        scalars = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in flatten(values, "/").items()
            if isinstance(value, int | float)
        ]
        try:
            with self.path.open("a") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")
            self._append_events({"step": step, "summary": Summary(value=scalars)})
        except OSError as error:
            say(f"Could not log step {step} ({error}).")
