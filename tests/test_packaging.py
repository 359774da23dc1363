import shutil
import subprocess
import sys
from zipfile import ZipFile

from tests.support import ROOT

PACKAGES = "beit_adapt", "configs", "finetune", "openset_eval", "pretrain", "uda_seg"


def test_the_wheel_holds_every_source_file_recipe_and_template(tmp_path):
    tree = tmp_path / "tree"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, tree], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    held = {
        name.replace("beit_adapt/recipes", "configs") for name in ZipFile(wheel).namelist() if "dist-info" not in name
    }
    assert held == expected
