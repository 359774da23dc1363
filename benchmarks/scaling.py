"""Checks that indexing and scoring grow linearly, and that a long run's memory stays flat.

python benchmarks/scaling.py --out DIR [--samples 1280000 12800000] [--steps 2000]
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil

from beit_adapt.cli import exiting_on_errors
from beit_adapt.console import show_table
from beit_adapt.data.scenes import draw_world
from beit_adapt.publishing import require_empty

SAMPLES_PER_SHARD = 12_800
INDEXING = """
import sys, time
from beit_adapt.data.addresses import open_images
started = time.monotonic()
open_images(sys.argv[1]).order(0)[0]
"""
SCORING = """
import sys, time
import openset_eval.challenge
from beit_adapt.cli import run_command
started = time.monotonic()
run_command(sys.argv[1:])
"""
COSTS = """
seconds = time.monotonic() - started
import torch
from beit_adapt.hardware import peak_memory
print(seconds, peak_memory(torch.device("cpu")) / 1e9)
"""


def measure(program: str, *arguments: object) -> tuple[float, float]:
    """Seconds without the imports, and peak GB, in a process of its own."""
    *_, seconds, peak = subprocess.check_output([sys.executable, "-c", program + COSTS, *map(str, arguments)]).split()
    return float(seconds), float(peak)


def linked_shards(folder: Path, samples: int) -> Path:
    """One shard of one-byte images under many names. Each name is scanned anew, and the disk holds it once."""
    folder.mkdir(parents=True)
    with tarfile.open(folder / "0.tar", "w") as archive:
        for key in range(SAMPLES_PER_SHARD):
            member = tarfile.TarInfo(f"{key}.jpg")
            member.size = 1
            archive.addfile(member, io.BytesIO(b"0"))
    for number in range(1, samples // SAMPLES_PER_SHARD):
        (folder / f"{number}.tar").hardlink_to(folder / "0.tar")
    return folder


def list_and_submission(folder: Path, samples: int) -> list[object]:
    rng = np.random.default_rng(0)
    with (folder / "list.txt").open("w") as file:
        file.writelines(f"./val/set{n % 3}/{n % 997}/{n}.jpg {n % 1200}\n" for n in range(samples))
    with (folder / "pred.txt").open("w") as file:
        lines = zip(rng.permutation(samples).tolist(), rng.random(samples).tolist(), strict=True)
        file.writelines(f"./val/set{n % 3}/{n % 997}/{n}.jpg {n % 1000} {score}\n" for n, score in lines)
    return ["visda", "--list", folder / "list.txt", "--submission", folder / "pred.txt", "--out", folder]


def memory_over_steps(arguments: list[object], run: Path, steps: int) -> list[str]:
    """Resident MB after each quarter of the run."""
    flags = ["--config", "tiny", "--train.steps", steps + 200, "--train.save_every", 100, "--out", run]
    process = psutil.Popen(
        [sys.executable, "-m", "beit_adapt", *map(str, arguments + flags)], stdout=subprocess.DEVNULL
    )
    sizes = []
    for quarter in range(1, 5):
        while not (run / "metrics.jsonl").exists() or _last_step(run) < quarter * steps // 4:
            if process.poll() is not None:
                raise RuntimeError(f"{arguments[0]} ended early.")
            time.sleep(0.2)
        sizes.append(f"{process.memory_info().rss / 1e6:.0f}")
    process.kill()
    process.wait()
    return sizes


def _last_step(run: Path) -> int:
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]
    return json.loads(lines[-1])["step"] if lines else 0


@exiting_on_errors()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--samples", type=int, nargs="*", default=[1_280_000, 12_800_000])
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    if any(samples < 1 or samples % SAMPLES_PER_SHARD for samples in options.samples) or options.steps < 1:
        parser.error(f"--samples must be multiples of {SAMPLES_PER_SHARD}, and --steps at least 1")
    out, world = options.out, options.out / "world"
    require_empty(out)
    os.environ["BEIT_ADAPT_CACHE"] = str(out / "cache")

    rows = []
    for samples in sorted(set(options.samples)):
        folder = linked_shards(out / str(samples), samples)
        works = {"indexing": [INDEXING, folder], "scoring": [SCORING, *list_and_submission(folder, samples)]}
        for name, work in works.items():
            seconds, peak = measure(*work)
            rows.append([name, f"{samples:,}", f"{seconds:.1f}", f"{1e6 * seconds / samples:.1f}", f"{peak:.2f}"])
    show_table(
        "Growth with the samples",
        ["work", "samples", "seconds", "µs a sample", "peak GB"],
        sorted(rows, key=lambda row: row[0]),
    )

    draw_world(world, seed=0, count=48)
    small = ["--train.batch_size", 2]
    trainers = {
        "tokenizer": ["--data", world / "unlabelled", "--size", 16, *small],
        "pretrain": ["--data", world / "unlabelled", "--tokenizer", out / "start", "--size", 32, *small],
        "finetune": ["--data", world / "objects/day", "--size", 32, "--high_resolution.size", "null", *small],
        "uda": ["--source", world / "scenes/day", "--target", world / "scenes/dusk", "--crop", 32, *small],
    }
    first = ["tokenizer", "--config", "tiny", "--train.steps", 1, *trainers["tokenizer"], "--out", out / "start"]
    subprocess.run([sys.executable, "-m", "beit_adapt", *map(str, first)], check=True, stdout=subprocess.DEVNULL)
    rows = [[name, *memory_over_steps([name, *flags], out / name, options.steps)] for name, flags in trainers.items()]
    show_table(
        "Resident MB by step", ["trainer", *(str(quarter * options.steps // 4) for quarter in range(1, 5))], rows
    )


if __name__ == "__main__":
    main()
