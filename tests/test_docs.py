import re
import shlex
import shutil
import subprocess
from dataclasses import is_dataclass
from functools import cache
from pkgutil import resolve_name
from typing import get_type_hints

import pytest

from beit_adapt.cli import COMMANDS
from tests.support import ROOT, cli, noise, save, settings_for, write_cityscapes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAUNCHERS, LAUNCHER_FLAGS = ("python", "deepspeed", "sbatch"), {"no_ssh", "only"}
SCRIPTS = {
    "pretrain/run.py": "pretrain",
    "finetune/run.py": "finetune",
    "openset_eval/visda.py": "visda",
    "uda_seg/train.py": "uda",
}
SMALL_SIZES = {
    "tokenizer": "--width 64 --blocks_per_group 1 --vocab_size 512 --size 16",
    "tokens": "--size 32 --views 1",
    "pretrain": "--size 32",
    "finetune": "--size 32 --high_resolution.size 40 --architecture null",
    "uda": "--crop 64 --source_size 64 --target_size 64 --head.channels 8 --architecture null "
    "--feature_distance.classes [] --teacher.image_margins [0,0,0]",
}


def test_the_method_page_names_functions_that_exist():
    places = re.findall(r"`([\w.]+)` in `([\w/]+)\.py`", (ROOT / "docs/method.md").read_text())
    assert len(places) > 10
    for name, file in places:
        assert callable(resolve_name(f"{file.replace('/', '.')}:{name}"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_files_and_flags_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for file in re.findall(r"`((?:beit_adapt|uda_seg|pretrain|finetune|benchmarks)/[\w/]+\.py)`", text):
        assert (ROOT / file).exists()
    assert set(re.findall(r"`--([\w.]+)", text)) - LAUNCHER_FLAGS <= all_flags()


@cache
def all_flags():
    def flags(kind, prefix=""):
        for name, hint in get_type_hints(kind).items():
            yield from flags(hint, f"{prefix}{name}.") if is_dataclass(hint) else [prefix + name]

    return {
        "config",
        "help",
        *(flag for command in COMMANDS.values() for flag in flags(resolve_name(command.settings))),
    }


@pytest.mark.parametrize("name", ["clusters.md", "train.sbatch"])
def test_the_batch_fits_the_nodes_that_are_asked_for(name):
    ((nodes, command),) = re.findall(r"sbatch --nodes (\d+) \S+ (.*) --data", (ROOT / "docs" / name).read_text())
    train = settings_for(command, "--out unused --data", ROOT).train
    assert train.micro_batches_per_rank(8 * int(nodes)) == 1


@pytest.fixture
def desk(world, classifier, segmenter, tmp_path, monkeypatch):
    """A folder with everything that the pages' commands name and do not make."""
    scenes, objects = world / "scenes", world / "objects"
    links = {
        **dict.fromkeys(["IMAGES", "SHARDS", "night"], scenes / "dusk_val/images"),
        **dict.fromkeys(["LABELLED", "imagenet/train", "imagenet/val"], objects / "day"),
        **dict.fromkeys(["runs/segmenter", "runs/baseline"], segmenter),
        "day": scenes / "day",
        "classes.txt": scenes / "classes.txt",
        "dusk": objects / "dusk",
    }
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    shutil.copy(objects / "dusk.txt", tmp_path / "LIST")
    write_cityscapes(tmp_path / "CITYSCAPES")
    shutil.copytree(tmp_path / "CITYSCAPES", tmp_path / "GTA5")
    for name in ("a.png", "b.png"):
        save(noise(8, 12).repeat(80, 0).repeat(80, 1), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def commands_in(script):
    """bash runs the script, with our programs as functions that print their arguments. Launchers are taken off."""
    printing = "".join(f'{name}() {{ printf "%q " "$@"; echo; }}\n' for name in ("beit-adapt", *LAUNCHERS))
    silent = "".join(f"{name}() {{ :; }}\n" for name in ("make", "tensorboard"))
    done = subprocess.run(["bash", "-ec", printing + silent + script], capture_output=True, text=True, check=True)
    for line in done.stdout.splitlines():
        arguments = [SCRIPTS.get(word, word) for word in shlex.split(line)]
        yield arguments[next(place for place, word in enumerate(arguments) if word in COMMANDS) :]


def shrunk(arguments, tokenizer):
    """With flags that cut a recipe down to two steps, and stand-ins for what it would download."""
    name = arguments[0]
    flags = SMALL_SIZES.get(name, "").split()
    if flags:
        flags += ["--train.steps", "2", "--train.batch_size", "2"]
        flags += ["--backbone", "beit_tiny"] * (name != "tokenizer" and "--backbone" not in arguments)
        flags += ["--tokenizer", str(tokenizer)] * (name == "pretrain" and "--tokenizer" not in arguments)
    return arguments + flags


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```sh" in page.read_text() and page.name != "figures.md"],
    ids=lambda page: page.name,
)
def test_the_commands_run(page, desk, tokenizer, classifier):
    text = page.read_text()
    if "--out runs/classifier" not in text:
        (desk / "runs/classifier").symlink_to(classifier)
    for name, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", text, re.DOTALL):
        (desk / name).write_text(content)
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
            continue
        for arguments in commands_in(code):
            cli(shrunk(arguments, tokenizer))
            assert "--out" not in arguments or any((desk / arguments[arguments.index("--out") + 1]).iterdir())
