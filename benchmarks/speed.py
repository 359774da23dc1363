"""Times our code and what a user would otherwise run, in turn and at the same precision.

python -m benchmarks.speed --out DIR [--only cdac_mit_b5_256 pretrain] [--repeats 3]
"""

import argparse
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from beit_adapt.cli import exiting_on_errors
from beit_adapt.console import console, say, show_table
from beit_adapt.hardware import peak_memory, pick_device, pick_dtype
from beit_adapt.publishing import require_empty, write_json
from benchmarks.costs import count_costs
from benchmarks.pipelines import Evaluation, PretrainingInput, Scoring, SegmentationInput
from benchmarks.samples import write_samples
from benchmarks.steps import Adaptation, Finetuning, Pretraining, Workload

COLUMNS = {
    "seconds": ("s", ".3g"),
    "speed_up": ("x our time", ".2f"),
    "peak_gb": ("peak GB", ".1f"),
    "gflop": ("GFLOP", ",.0f"),
    "matrix_share": ("of matrix rate", ".0%"),
    "operator_calls": ("calls", ","),
    "host_syncs": ("syncs", ","),
}
USUAL_SECONDS, MAX_EXTRA_REPEATS = 30, 20  # short work is repeated more often
STEPS_TO_RECORD = 2
ANSWERS = {"help": ["uda", "--help"], "settings_error": ["uda", "--wrong"]}


class Row(NamedTuple):
    workload: Callable[[Path], Workload]
    rivals: tuple[str, ...] = ("baseline",)


def rows() -> dict[str, Row]:
    images = 64 if torch.cuda.is_available() else 16
    plain = ("without_graphs",) if torch.cuda.is_available() else ()
    both = ("baseline", *plain)
    return {
        "cdac_mit_b5_256": Row(partial(Adaptation, backbone="mit_b5", crop=256), (*both, "baseline_fp32")),
        "cdac_mit_b5_512": Row(partial(Adaptation, backbone="mit_b5", crop=512), both),
        "cdac_beit_b_256": Row(partial(Adaptation, backbone="beit_b", crop=256), both),
        "cdac_beit_b_512": Row(partial(Adaptation, backbone="beit_b", crop=512), both),
        "cdac_hrda_mic_mit_b5_1024": Row(partial(Adaptation, backbone="mit_b5", crop=1024, everything=True), ()),
        "pretrain": Row(partial(Pretraining, images=images), both),
        "pretrain_cached": Row(partial(Pretraining, images=images, cached=True), plain),
        "finetune_224": Row(partial(Finetuning, images=images, size=224), both),
        "finetune_384": Row(partial(Finetuning, images=images // 4, size=384), both),
        "scoring": Row(Scoring),
        "evaluation": Row(Evaluation),
        "pretraining_input": Row(PretrainingInput),
        "segmentation_input": Row(SegmentationInput),
    }


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def measure(name: str, side: str, folder: Path, repeats: int) -> dict[str, float]:
    """Runs in a process of its own, so that the peak memory is this side's alone."""
    console.quiet = True
    workload = rows()[name].workload(folder)
    work, device = getattr(workload, side)(), workload.device
    first = median_seconds(work, 1)  # with any compiling
    with workload.countable():
        costs = count_costs(work, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()  # before a graph is recorded, since its replays allocate nothing
        for _ in range(STEPS_TO_RECORD):
            work()
    seconds = median_seconds(work, max(1, repeats, min(MAX_EXTRA_REPEATS, int(USUAL_SECONDS / first))))
    return {"seconds": seconds, "first_seconds": first, "peak_gb": peak_memory(device) / 1e9} | costs


def in_new_process(function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    """Empty if it ran out of memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(function, *arguments).result()
        except (BrokenProcessPool, torch.OutOfMemoryError):
            return {}


def describe_machine() -> dict[str, Any]:
    device = pick_device()
    dtype, rates = pick_dtype("auto", device), {}
    for name, kind in (("matrix_gflops", dtype), ("matrix_gflops_fp32", torch.float32)):
        matrix = torch.randn(4096, 4096, device=device, dtype=kind)
        rates[name] = round(2 * 4096**3 / 1e9 / median_seconds(partial(torch.mm, matrix, matrix), 5))
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} CPU"
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "precision": str(dtype),
    } | rates


def _compare(figures: dict[str, dict[str, dict[str, Any]]], machine: dict[str, Any]) -> None:
    if "pretrain_cached" in figures and "pretrain" in figures:
        figures["pretrain_cached"]["baseline"] = dict(figures["pretrain"]["baseline"])
    for sides in figures.values():
        for side, found in sides.items():
            if found.get("gflop"):
                rate = machine["matrix_gflops_fp32" if side.endswith("fp32") else "matrix_gflops"]
                found["matrix_share"] = found["gflop"] / found["seconds"] / rate
            if side != "ours" and found and sides["ours"]:
                found["speed_up"] = found["seconds"] / sides["ours"]["seconds"]


def _cells(found: dict[str, Any]) -> list[str]:
    cells = [format(found[key], form) if key in found else "" for key, (_, form) in COLUMNS.items()]
    return cells if found else ["out of memory"]


@exiting_on_errors()
def main(arguments: list[str] | None = None) -> None:
    names = [*rows(), *ANSWERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=20 if torch.cuda.is_available() else 3)
    options = parser.parse_args(arguments)
    require_empty(options.out)

    machine, figures = in_new_process(describe_machine), {}
    with TemporaryDirectory() as scratch:
        write_samples(folder := Path(scratch))
        for name in options.only:
            if name in ANSWERS:
                answer = partial(
                    subprocess.run, [sys.executable, "-m", "beit_adapt", *ANSWERS[name]], capture_output=True
                )
                figures[name] = {"ours": {"seconds": median_seconds(answer, 5)}}
            else:
                sides = (*rows()[name].rivals, "ours")
                figures[name] = {side: in_new_process(measure, name, side, folder, options.repeats) for side in sides}
            _compare(figures, machine)
            write_json(options.out / "benchmarks.json", {"machine": machine, "workloads": figures})
            say(f"Measured {name}.")
    table = [[f"{name} {side}", *_cells(found)] for name, sides in figures.items() for side, found in sides.items()]
    title = ", ".join(f"{key} {value}" for key, value in machine.items())
    show_table(title, ["work", *(heading for heading, _ in COLUMNS.values())], table)


if __name__ == "__main__":
    main()
