"""Kills each trainer again and again, and checks that it ends bit for bit as an unbroken run does.

python benchmarks/kills.py --out DIR [--kills 20]
"""

import argparse
import os
import random
import signal
import sys
import time
from multiprocessing import get_context
from pathlib import Path

from beit_adapt.cli import COMMANDS, exiting_on_errors, run_command
from beit_adapt.console import console, show_table
from beit_adapt.data.scenes import draw_world
from beit_adapt.publishing import require_empty
from beit_adapt.training.states import States

STEPS_PER_KILL = 8
LONGEST_WAIT = 0.3
# Each start is a new process, forked from one that has only imported the trainers. That saves most of its time.
PROCESSES = get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [command.function.partition(":")[0] for command in COMMANDS.values() if command.recipes]
)


def run_quietly(arguments: list[str]) -> None:
    console.quiet = True
    run_command(arguments)


def kill_once(arguments: list[str], run: Path, kills_so_far: int, rng: random.Random) -> bool:
    """Start the command and kill it while it trains: every other time, during a save. Returns whether one was cut."""
    states = States(run / "state")
    reached = max(states.steps(), default=0)
    process = PROCESSES.Process(target=run_quietly, args=[arguments])
    process.start()
    while max(states.steps(), default=0) == reached and process.is_alive():
        time.sleep(0.002)
    time.sleep(rng.uniform(0, LONGEST_WAIT) * rng.random())
    while kills_so_far % 2 and not any(states.folder.glob(".partial-*")) and process.is_alive():
        time.sleep(0.0005)
    process.kill()
    process.join()
    if process.exitcode != -signal.SIGKILL:
        raise RuntimeError(f"The run ended with status {process.exitcode} before it was killed.")
    return any(states.folder.glob(".partial-*"))


def compare(arguments: list[str], out: Path, kills: int, seed: int = 0) -> tuple[int, bool]:
    """How many kills cut a save, and whether model, teacher and optimiser all came out identical."""
    steps = STEPS_PER_KILL * kills + 30
    arguments = [*arguments, "--train.steps", str(steps), "--train.save_every", "2", "--out"]
    killed, unbroken, rng = out / "killed", out / "unbroken", random.Random(seed)
    mid_save = sum(kill_once([*arguments, str(killed)], killed, count, rng) for count in range(kills))
    for run in (killed, unbroken):
        run_command([*arguments, str(run)])
    files = "model/model.safetensors", f"state/step-{steps:09d}/state.safetensors"
    return mid_save, all((killed / file).read_bytes() == (unbroken / file).read_bytes() for file in files)


@exiting_on_errors()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    out, world = options.out, options.out / "world"
    require_empty(out)
    draw_world(world, seed=0, count=48)
    trainers = {
        "tokenizer": ["--data", world / "unlabelled"],
        "pretrain": ["--data", world / "unlabelled", "--tokenizer", out / "tokenizer/unbroken"],
        "finetune": ["--data", world / "objects/day", "--high_resolution.share", "0.7", "--augment.rand_augment", "5"],
        "uda": ["--source", world / "scenes/day", "--target", world / "scenes/dusk"],
    }
    outcomes = {
        name: compare([name, "--config", "tiny", *map(os.fspath, flags)], out / name, options.kills)
        for name, flags in trainers.items()
    }
    rows = [[name, str(options.kills), str(cut), "yes" if same else "NO"] for name, (cut, same) in outcomes.items()]
    show_table("SIGKILL, then the same command", ["trainer", "kills", "in mid-save", "bit-identical"], rows)
    sys.exit(0 if all(same for _, same in outcomes.values()) else 1)


if __name__ == "__main__":
    main()
