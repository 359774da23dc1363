import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from beit_adapt.data.scenes import draw_world
from beit_adapt.training.outputs import Outputs
from tests.support import cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # with torch loaded, the usual 700 takes a tenth of the time of tracing a model

DATA_VARIABLE = "BEIT_ADAPT_TEST_DATA"


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no process is left to finish one alone."""
    items.sort(key=lambda item: item.path.name != "test_pipeline.py")


def pytest_runtest_setup(item):
    if any(map(item.get_closest_marker, ("data", "download"))) and not os.environ.get(DATA_VARIABLE):
        pytest.skip(f"${DATA_VARIABLE} is not set")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["BEIT_ADAPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_reports(monkeypatch):
    """Drawing one takes longer than a tiny run."""
    monkeypatch.setattr(Outputs, "report", lambda *_, **__: None)


@pytest.fixture(scope="session")
def real_data():
    return Path(os.environ[DATA_VARIABLE])


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("world")
    draw_world(root, seed=0, count=48)
    return root


@pytest.fixture(scope="session")
def tokenizer(world, tmp_path_factory):
    run = tmp_path_factory.mktemp("tokenizer")
    cli(
        "tokenizer --config tiny --train.steps 1 --train.lr 1e-5 --data", world / "scenes/dusk_val/images", "--out", run
    )
    return run


@pytest.fixture(scope="session")
def trainers(world, tokenizer):
    """Each trainer's arguments, without --out: two micro-batches a step."""
    scenes, few = world / "scenes", world / "scenes/dusk_val/images"
    common = ["--config", "tiny", "--train.batch_size", "4", "--train.micro_batch_size", "2", "--train.steps", "6"]
    data = {
        "tokenizer": ["--data", few, "--size", "16"],
        "pretrain": ["--data", few, "--tokenizer", tokenizer, "--size", "32"],
        "finetune": [
            "--data",
            world / "objects/day",
            "--size",
            "32",
            "--high_resolution.size",
            "48",
            "--high_resolution.share",
            "0.34",
            "--augment.rand_augment",
            "5",
        ],
        "uda": [
            "--source",
            scenes / "day",
            "--target",
            scenes / "dusk",
            "--crop",
            "32",
            "--feature_distance.classes",
            "[car]",
        ],
    }
    return {name: [name, *common, *map(str, flags)] for name, flags in data.items()}


@pytest.fixture(scope="session")
def classifier(world, tmp_path_factory):
    run = tmp_path_factory.mktemp("classifier")
    cli(
        "finetune --config tiny --train.steps 30 --size 32 --high_resolution.size null --data",
        world / "objects/day",
        "--out",
        run,
    )
    return run


@pytest.fixture(scope="session")
def segmenter(trainers, world, tmp_path_factory):
    run = tmp_path_factory.mktemp("segmenter")
    cli(trainers["uda"], "--val", world / "scenes/dusk_val", "--out", run)
    return run
