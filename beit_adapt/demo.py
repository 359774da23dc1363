"""`beit-adapt demo`: every stage on a drawn world, through the commands that users type."""

import shlex
import time
from pathlib import Path

import numpy as np
from PIL import Image

from beit_adapt.cli import run_command
from beit_adapt.console import duration, percent, say, show_table
from beit_adapt.data.scenes import KNOWN, draw_world
from beit_adapt.errors import UserError
from beit_adapt.files import read_json
from beit_adapt.pictures import coloured, save_sheet
from beit_adapt.publishing import published, write_json
from beit_adapt.run_layout import REPORT_FILE, RESULTS_FILE
from beit_adapt.settings import DemoSettings
from beit_adapt.training.run_folder import stored_settings

PICTURED_SCENES = 4
SEGMENTERS = {"source_only": "source only", "cdac": "adapted"}


def _command(*arguments: object, **flags: object) -> None:
    words = [
        str(word) for word in (*arguments, *(part for name, value in flags.items() for part in (f"--{name}", value)))
    ]
    say(f"\n$ beit-adapt {shlex.join(words)}")
    run_command(words)


def _run_stages(out: Path, seed: int) -> None:
    objects, scenes = out / "data" / "objects", out / "data" / "scenes"
    recipe = ["--config", "demo", "--train.seed", seed]
    if not (out / "shards").exists():
        _command("shard", out / "data" / "unlabelled", out=out / "shards")
    _command("tokenizer", *recipe, data=out / "shards", out=out / "tokenizer")
    _command("pretrain", *recipe, data=out / "shards", tokenizer=out / "tokenizer", out=out / "pretrain")
    _command("finetune", *recipe, data=objects / "day", backbone=out / "pretrain", out=out / "finetune")
    # So small a model's features move with the light, which makes the feature scores swing from seed to seed.
    lists = {"list": objects / "dusk.txt", "source": objects / "day"}
    _command("visda", model=out / "finetune", **lists, score="entropy", out=out / "visda")
    for method in SEGMENTERS:
        data = {"source": scenes / "day", "target": scenes / "dusk", "val": scenes / "dusk_val"}
        _command("uda", *recipe, method=method, backbone=out / "finetune", **data, out=out / method)
        _command("predict", out / method, scenes / "dusk_val", overlays="false", out=out / "masks" / method)


def _save_picture(out: Path) -> None:
    scenes = out / "data" / "scenes"
    rows = []
    for name in (f"{index:04d}.png" for index in range(PICTURED_SCENES)):
        masks = [scenes / "dusk_val" / "labels" / name, *(out / "masks" / method / name for method in SEGMENTERS)]
        images = [Image.open(scenes / domain / "images" / name).convert("RGB") for domain in ("day", "dusk_val")]
        rows.append([*images, *(coloured(np.asarray(Image.open(mask))) for mask in masks)])
    captions = ["day (labelled)", "dusk (unlabelled)", "truth at dusk", *SEGMENTERS.values()]
    save_sheet(out / "predictions.png", captions, rows, "Drawn scenes, not photographs")


def _require_own_folder(out: Path, seed: int) -> None:
    if any(out.glob("[!.]*")) and not (out / "data" / "objects" / "dusk.txt").exists():
        raise UserError(f"--out: {out} holds files that are not a demo's. Choose another folder.")
    first_stage = stored_settings(out / "tokenizer")
    if (earlier := first_stage.get("train.seed", seed)) != seed:
        raise UserError(f"--out: {out} holds a demo with --seed {earlier}. Choose another folder.")
    if (home := Path(first_stage.get("data", out / "shards")).parent) != out:
        raise UserError(f"--out: {out} holds a demo that can only continue in {home}. Choose another folder.")


def run(settings: DemoSettings) -> None:
    started, out = time.monotonic(), settings.out
    _require_own_folder(out, settings.seed)
    if not (out / "data").exists():
        with published(out / "data") as draft:
            draw_world(draft, settings.seed)
    _run_stages(out, settings.seed)
    _save_picture(out)

    pretrain, visda, source_only, cdac = (
        read_json(out / run / RESULTS_FILE) for run in ("pretrain", "visda", *SEGMENTERS)
    )
    figures = [
        ("token_acc", "Masked-token accuracy", pretrain["acc"], "commonest token", pretrain["commonest_token_acc"]),
        ("acc", "Open-set ACC at dusk", visda["acc"], "chance", 100 / len(KNOWN)),
        ("auroc", "Open-set AUROC at dusk", visda["auroc"], "chance", 50.0),
        ("miou", "Adapted mIoU at dusk", cdac["miou"], "source only", source_only["miou"]),
    ]
    rows = [[title, percent(value), against, percent(base)] for _, title, value, against, base in figures]
    show_table(
        f"\nThis command took {duration(time.monotonic() - started)}.",
        ["figure", "result", "against", "baseline"],
        rows,
    )
    baselines = {key: base for key, _, _, _, base in figures}
    write_json(out / RESULTS_FILE, {key: value for key, _, value, _, _ in figures} | {"baselines": baselines})
    say("The data is drawn, so these figures show that each stage learns, and say nothing about real images.")
    say(f"Look at {out / 'predictions.png'}, and at each stage's report, such as {out / 'cdac' / REPORT_FILE}.")
    say("For your own images, see docs/own-data.md.")
