import subprocess
import sys

import pytest

from beit_adapt.cli import COMMANDS, main
from beit_adapt.parsing import shipped_recipes
from tests.support import ROOT, cli, refusal, settings_for

REQUIRED = {
    "tokenizer": "--data .",
    "pretrain": "--data .",
    "finetune": "--data . --backbone beit_b",
    "uda": "--source . --target . --backbone beit_b",
}
RECIPES = [(name, recipe) for name in REQUIRED for recipe in shipped_recipes(COMMANDS[name].recipes)]


@pytest.mark.parametrize(("command", "recipe"), RECIPES)
def test_every_recipe_loads_by_name(command, recipe):
    train = settings_for(command, "--config", recipe, REQUIRED[command], "--out unused").train
    assert train.total_steps(1000) > 0


def test_recipes_hold_the_papers_numbers():
    uda = settings_for("uda --config table4_row2", REQUIRED["uda"], "--out unused")
    assert (uda.cdac.t2s, uda.cdac.s2t, uda.cdac.attention_weight, uda.teacher.margins) == (True, False, 0, (15, 120))
    assert (uda.train.steps, uda.train.warmup * 40_000, uda.train.lr, uda.train.head_lr_scale) == (
        40_000,
        1500,
        6e-5,
        10,
    )
    pretrain = settings_for("pretrain --config beit_b --data . --out unused --train.batch_size 512").train
    assert (pretrain.total_steps(1024), pretrain.peak_lr, pretrain.clip) == (1600, 1.5e-3 / 4, 3)


def test_the_stronger_recipes_hold_the_published_settings():
    gta, acdc, dino = (
        settings_for("uda --config", name, REQUIRED["uda"], "--out unused")
        for name in ("gta_cdac_hrda_mic_mit_b5", "acdc_hrda_mic_mit_b5", "gta_mic_dinov2_l")
    )
    assert (gta.method, gta.hrda, gta.mic.enabled, gta.crop_size) == ("cdac", True, True, (1024, 1024))
    assert (gta.teacher.margins, gta.teacher.image_margins, gta.train.eval_every) == ((0, 0), (30, 240, 30), 4000)
    assert (acdc.method, acdc.mic.with_source, acdc.mic.colour, acdc.teacher.margins) == (
        "daformer",
        True,
        False,
        (0, 0),
    )
    assert (dino.train.lr, dino.train.batch_size, dino.mic.masking, dino.head.decoder) == (5e-6, 8, "tokens", "light")
    assert "--backbone: needs a value" in refusal("uda --config bridge --source . --target . --out unused")


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert f"usage: beit-adapt {command}" in shown and "Check(" not in shown


def test_an_empty_path_is_not_the_working_directory(tmp_path):
    (tmp_path / "empty.yaml").write_text("val: ''")
    for flags in (["--target", ""], ["--target="], ["--config", tmp_path / "empty.yaml"]):
        assert "is empty" in refusal("uda --config tiny --source", tmp_path, "--out", tmp_path / "run", flags)


def test_flags_win_over_files_wherever_they_stand(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("\ufefftrain:\r\n  lr: 1e-4\r\n  steps: 9\r\n".encode())
    flags = "--train.steps 7 --config tiny --config"
    train = settings_for("pretrain", flags, tmp_path / "mine.yaml", "--data . --out unused").train
    assert (train.steps, train.lr, train.batch_size, train.clip) == (7, 1e-4, 16, 3)


def test_the_later_of_steps_and_epochs_counts():
    by_epochs = settings_for("pretrain --config tiny --train.epochs 2 --data . --out unused").train
    by_steps = settings_for("finetune --config beit_b --train.steps 3 --backbone beit_b --data . --out unused").train
    assert (by_epochs.total_steps(80), by_steps.total_steps(80)) == (10, 3)


def test_the_length_follows_the_order_of_flags_and_included_files(tmp_path):
    (tmp_path / "base.yaml").write_text("train:\n  epochs: 2")
    (tmp_path / "mine.yaml").write_text("__include__: base.yaml\nsize: 32")
    (tmp_path / "length.yaml").write_text("epochs: 2")
    (tmp_path / "nested.yaml").write_text("train: {__include__: length.yaml}")
    (tmp_path / "merged.yaml").write_text("train: {<<: {epochs: 2}}")
    for flags, length in [
        *((["--config", tmp_path / f"{name}.yaml"], (None, 2)) for name in ("mine", "nested", "merged")),
        ("--train.steps 3 --train.epochs 2", (None, 2)),
        ("--train.epochs 2 --train.steps 3", (3, None)),
    ]:
        train = settings_for("pretrain --config tiny --data . --out unused", flags).train
        assert (train.steps, train.epochs) == length


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--train.step 3", "--train.step. Did you mean --train.steps"),
        ("--lr 3", "Did you mean --train.lr"),
        ("--train.steps many", "train.steps"),
        ("--train.steps 0", "--train.steps: must be at least 1"),
        ("--train.lr .nan", "--train.lr: must be above 0"),
        ("--config tinny", "'tinny' is neither a file nor a shipped recipe. Recipes: tiny"),
        ("--val no/such/folder", "--val: no/such/folder does not exist"),
        ("--backbone missing.pth", "--backbone: missing.pth does not exist"),
        ("--val ~nobody_here/x", "--val: ~nobody_here/x does not exist"),
        ("--method best", "method"),
        ("--crop [64,8]", "--crop"),
        ("--train.batch_size 3", "--train.batch_size 3 does not split"),
        ("--train.precision fp16 --train.zero_stage 2", "cannot run in fp16"),
        (f"--out {__file__}", "is a file"),
    ],
)
def test_mistakes_are_named(flags, named):
    message = refusal("uda --config tiny --source . --target . --out unused", flags)
    assert named in message and message.count("\n") < 10


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("train:\n  # lr: 1\ndrop_path: 0", "line 1: 'train' is a group"),
        ("drop_path: {{rate}}", "line 1: expected 'name: value'"),
        ("train:\n  steps: 4\n  epochs: 2", "sets both"),
        ("train:\n  stepz: 3\n", "stepz"),
        ("size:\njitter: 0\n", "--size: needs a value"),
        ("train:\n  schedule:\n", "schedule"),
        ("train:\n", "train"),
        ("train: &loop {again: *loop}", "line 1: no setting is nested this deep"),
        ("# nothing\n", "holds no settings"),
        ("config: tiny\n", "line 1: a file cannot hold 'config'"),
        ("train:\n  lr: 1\nsize: 64\ntrain:\n  steps: 3\n", "line 4: 'train' is already set on line 1"),
        ("train:\n\tlr: 1\n", "is not YAML"),
    ],
)
def test_mistakes_in_files_are_named(text, named, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    assert named in refusal("pretrain --data . --out unused --config", tmp_path / "mine.yaml")


@pytest.mark.parametrize("script", ["pretrain/run.py", "finetune/run.py", "openset_eval/visda.py", "uda_seg/train.py"])
def test_scripts_refuse_before_importing_torch(script):
    command = [sys.executable, "-X", "importtime", ROOT / script, "--local_rank=0", "--wrong", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "no setting --wrong" in done.stderr
    assert "Traceback" not in done.stderr and " torch\n" not in done.stderr
    # The script's folder comes first on sys.path.
    siblings = {path.stem for path in (ROOT / script).parent.glob("*.py")}
    assert not siblings & {*sys.stdlib_module_names, "datasets", "tokenizers", "evaluate"}


def test_a_newcomers_slips_are_named(tmp_path, monkeypatch):
    assert "--dry_run true, or" in refusal("uda --dry_run --out", tmp_path)
    assert "--adapt true, or" in refusal("visda --out", tmp_path, "--adapt")
    assert "MODEL is given without a flag: beit-adapt predict MODEL IMAGES" in refusal("predict --model beit_b")
    assert refusal("predict beit_b nowhere --out", tmp_path) == "IMAGES: nowhere does not exist."
    monkeypatch.setattr("os.access", lambda *_: False)  # root may write anywhere
    assert f"--out: {tmp_path} cannot be written" in refusal("predict beit_b", tmp_path, "--out", tmp_path / "new")


def test_a_users_script_is_not_taken_for_a_stage(tmp_path):
    (tmp_path / "finetune.py").write_text("raise SystemExit(9)")
    command = [sys.executable, "-m", "beit_adapt", "finetune", "--help"]
    assert "--backbone" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_the_version_is_the_projects(capsys):
    cli("--version")
    assert f'version = "{capsys.readouterr().out.strip()}"' in (ROOT / "pyproject.toml").read_text()
