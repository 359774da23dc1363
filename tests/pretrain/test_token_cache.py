import json
import shutil

import dall_e
import pytest
import torch
from PIL import Image, ImageOps

from beit_adapt.console import Progress
from pretrain import tokenizing
from pretrain.task import PretrainTask
from pretrain.views import View, recoloured
from tests.support import assert_identical, cli, last_state, refusal, results, run_until, settings_for

pytestmark = pytest.mark.usefixtures("without_reports")


@pytest.fixture
def flags(trainers, world, tmp_path, monkeypatch):
    """Twelve images in three parts, with two views each."""
    monkeypatch.setattr(tokenizing, "MIN_VIEWS_PER_PART", 10)
    shutil.copytree(world / "scenes/dusk_val/images", tmp_path / "images")
    shared = [*trainers["pretrain"][1:], "--data", tmp_path / "images", "--train.precision", "fp32"]
    cli("tokens", shared, "--views 2 --out", tmp_path / "cache")
    return shared


def test_cached_tokens_are_the_tokenizers_for_the_view_that_is_shown(flags, tmp_path, monkeypatch):
    task = PretrainTask(
        settings_for("pretrain", flags, "--out unused --tokens", tmp_path / "cache"), torch.device("cpu")
    )
    render = View.render
    monkeypatch.setattr(View, "render", lambda view, image, side: render(view, image, side, 32))
    samples = [task.sample(position) for position in range(48)]
    batch = torch.utils.data.default_collate(samples)
    assert (task.tokenizer(recoloured(batch)[1]) == batch["tokens"]).float().mean() > 0.995
    assert len(batch["tokens"].unique()) > 10
    assert len(batch["changes"].unique(dim=0)) == 24 < len(batch["positions"].unique(dim=0))


def test_an_outage_leaves_no_gap_in_the_cache(flags, tmp_path, monkeypatch):
    command, images, away = (
        ("tokens", flags, "--views 2 --out", tmp_path / "second"),
        tmp_path / "images",
        tmp_path / "away",
    )
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "advance", lambda *_: images.exists() and images.rename(away))
        assert "No such file" in refusal(*command)
    away.rename(images)
    cli(*command)
    for part in (tmp_path / "cache").iterdir():
        assert (tmp_path / "second" / part.name).read_bytes() == part.read_bytes()


def test_a_cached_run_resumes_exactly(flags, tmp_path, monkeypatch):
    command = ["pretrain", *flags, "--tokens", tmp_path / "cache", "--out"]
    cli(command, tmp_path / "unbroken")
    run_until(2, monkeypatch, command, tmp_path / "broken")
    cli(command, tmp_path / "broken")
    assert_identical(last_state(tmp_path / "broken"), last_state(tmp_path / "unbroken"))


def test_a_cache_for_something_else_is_refused(flags, world, tmp_path):
    command = ["pretrain", *flags, "--tokens", tmp_path / "cache", "--out", tmp_path / "run"]
    torch.save(dall_e.Encoder(n_hid=64, n_blk_per_group=1, vocab_size=512), tmp_path / "encoder.pkl")
    others = {"jitter": 0.1, "size": 48, "data": world / "unlabelled", "tokenizer": tmp_path / "encoder.pkl"}
    for name, value in others.items():
        assert f"another --{name}" in refusal(command, [f"--{name}", value])
    assert "another --views" in refusal("tokens", flags, "--views 3 --out", tmp_path / "cache")
    assert "not a token cache" in refusal(command, "--tokens", world)

    ImageOps.invert(Image.open(tmp_path / "images/0003.png")).save(tmp_path / "images/0003.png")
    assert "0003.png has changed" in refusal(command)
    Image.new("RGB", (1, 1)).save(tmp_path / "images/0003.png")
    assert "0003.png has changed" in refusal(command)
    manifest = tmp_path / "cache/tokens.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    assert "format version 2" in refusal(command)


def test_an_unfinished_cache_is_refused_and_can_be_finished(flags, tmp_path):
    part = tmp_path / "cache/part-0000000005.npy"
    whole = part.read_bytes()
    part.write_bytes(whole[:-10])
    assert "cut short" in refusal("pretrain", flags, "--tokens", tmp_path / "cache", "--out", tmp_path / "run")
    part.unlink()
    cli("tokens", flags, "--views 2 --train.workers 1 --out", tmp_path / "cache")
    assert part.read_bytes() == whole


def test_an_image_that_was_damaged_never_trains_on_empty_tokens(flags, tmp_path, capsys):
    image = tmp_path / "images/0002.png"
    mended = image.read_bytes()
    image.write_bytes(b"damaged")
    cli("tokens", flags, "--views 1 --out", tmp_path / "gap")
    image.write_bytes(mended)
    cli("pretrain", flags, "--tokens", tmp_path / "gap", "--out", tmp_path / "run")
    assert "0002.png could not be read when" in capsys.readouterr().err


def test_deleting_the_part_that_is_named_mends_a_stale_cache(flags, tmp_path):
    image, part = tmp_path / "images/0007.png", tmp_path / "cache/part-0000000005.npy"
    command = ["pretrain", *flags, "--tokens", tmp_path / "cache", "--out", tmp_path / "run"]
    ImageOps.invert(Image.open(image)).save(image)
    assert f"{image} has changed since {part} was made" in refusal(command)
    part.unlink()
    cli("tokens", flags, "--views 2 --out", tmp_path / "cache")
    cli(command)
    assert results(tmp_path / "run")["steps"] == 6


def test_parts_shrink_as_views_grow_so_that_a_stop_loses_little(flags, tmp_path):
    cli("tokens", flags, "--views 5 --out", tmp_path / "more")
    assert [len(list((tmp_path / name).glob("part-*"))) for name in ("cache", "more")] == [3, 6]
