"""Times a training step of ours and of its baseline, in turn and at the same precision.

python -m benchmarks.speed --out DIR [--only cdac_mit_b5_256 pretrain_beit_b] [--repeats 5]
"""

import argparse
import platform
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import dall_e
import torch

from beit_adapt.console import console, say, show_table
from beit_adapt.data.scenes import CLASSES, draw_world
from beit_adapt.files import write_json
from beit_adapt.hardware import pick_device, pick_dtype
from beit_adapt.training.plan import peak_memory
from benchmarks.workloads import workloads

SIDES = ("baseline", "ours")


def median_seconds(step: Callable[[], object], repeats: int, device: torch.device) -> float:
    """After one step of warm-up."""
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def measure(name: str, side: str, folder: Path, repeats: int) -> dict[str, float]:
    """Runs in a process of its own, so that the peak memory is this side's alone."""
    console.quiet = True
    workload = workloads(torch.cuda.is_available())[name](folder)
    seconds = median_seconds(getattr(workload, side)(), repeats, workload.device)
    return {"seconds": seconds, "peak_gb": peak_memory(workload.device) / 1e9}


def in_new_process(*arguments: Any) -> dict[str, float] | None:
    """None if it ran out of memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(measure, *arguments).result()
        except (BrokenProcessPool, torch.OutOfMemoryError):
            return None


def describe_machine() -> dict[str, Any]:
    device = pick_device()
    dtype = pick_dtype("auto", device)
    matrix = torch.randn(4096, 4096, device=device, dtype=dtype)
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "precision": str(dtype),
        "matrix_gflops": round(2 * 4096**3 / 1e9 / median_seconds(lambda: matrix @ matrix, 3, device)),
    }


def main() -> None:
    names = list(workloads(torch.cuda.is_available()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    machine, figures, rows = describe_machine(), {}, []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        draw_world(folder / "world", seed=0, count=16)
        (folder / "19.txt").write_text("\n".join([*CLASSES, *(f"unused{index}" for index in range(19 - len(CLASSES)))]))
        torch.save(dall_e.Encoder(), folder / "encoder.pkl")
        for name in options.only:
            figures[name] = {side: in_new_process(name, side, folder, options.repeats) for side in SIDES}
            write_json(options.out / "benchmarks.json", {"machine": machine, "workloads": figures})
            baseline, ours = figures[name].values()
            cells = [
                f"{side[key]:.2f}" if side else "no memory"
                for key in ("seconds", "peak_gb")
                for side in (baseline, ours)
            ]
            rows.append([name, f"{baseline['seconds'] / ours['seconds']:.2f}x" if baseline and ours else "", *cells])
            say(" ".join(rows[-1]))
    show_table(str(machine), ["step", "speed-up", "baseline s", "ours s", "baseline GB", "ours GB"], rows)


if __name__ == "__main__":
    main()
