"""Every stage in turn, each starting from the one before."""

import pytest
import torch
from PIL import Image

from beit_adapt import load_model
from tests.support import BIN, PATIENCE, cli, free_port, launched, metrics, refusal, relative_error, results


def test_the_demo_learns_at_every_stage(tmp_path, capsys):
    cli("demo --out", demo := tmp_path / "demo")
    found = results(demo)
    baselines = found["baselines"]
    assert found["token_acc"] > baselines["token_acc"]
    assert found["acc"] >= 2 * baselines["acc"] and found["auroc"] > 70
    assert found["miou"] > baselines["miou"]
    assert "The data is drawn" in capsys.readouterr().out
    assert Image.open(demo / "predictions.png").width > 1000
    assert "a demo with --seed 0" in refusal("demo --seed 1 --out", demo)
    assert f"can only continue in {demo}." in refusal("demo --out", demo.rename(tmp_path / "moved"))


@pytest.mark.parametrize("name", ["results.json", "data"])
def test_the_demo_leaves_other_files_alone(name, tmp_path):
    (tmp_path / name).touch()
    assert "not a demo's" in refusal("demo --out", tmp_path)


def test_the_bridge_continues_pretraining_on_both_domains_and_adapts_from_it(trainers, tokenizer, world, tmp_path):
    scenes, both = world / "scenes", tmp_path / "both"
    both.mkdir()
    for domain in ("day", "dusk"):
        (both / domain).symlink_to(scenes / domain / "images")
    start, bridged, adapted = (tmp_path / name for name in "abc")
    few = "--train.steps 2 --train.batch_size 2 --train.lr 1e-6"
    pretrain = (
        "pretrain --config bridge --size 32",
        few,
        "--tokenizer",
        tokenizer,
        "--backbone",
        start,
        "--out",
        bridged,
    )
    cli(trainers["pretrain"], "--out", start)
    assert "day/labels holds masks, which would pass as images" in refusal(*pretrain, "--data", scenes)
    cli(*pretrain, "--data", both)
    data = "--source", scenes / "day", "--target", scenes / "dusk"
    cli("uda --config bridge --architecture null --crop 32", few, *data, "--backbone", bridged, "--out", adapted)
    first, second, third = (load_model(run).state_dict() for run in (start, bridged, adapted))
    assert relative_error(second["lm_head.weight"], first["lm_head.weight"]) < 1e-3
    assert 0 < relative_error(third["backbone.mask_token"], first["backbone.mask_token"]) < 1e-3
    assert {"masked", "attention"} <= metrics(adapted)[-1].keys()


@pytest.mark.data
def test_the_tiny_recipes_on_real_images(real_data, tmp_path):
    pacs, camvid = real_data / "pacs", real_data / "camvid"
    shards, tokenizer, pretrained, classifier, segmenter = (tmp_path / name for name in "abcde")
    cli("shard", real_data / "imagenet/images", "--out", shards)
    cli("tokenizer --config tiny --data", shards, "--out", tokenizer)
    assert results(tokenizer)["tokens_used"] > 30 and results(tokenizer)["psnr"] > 13

    launcher = BIN / "deepspeed", f"--num_gpus {min(2, torch.cuda.device_count() or 2)} --master_port {free_port()}"
    paths = "--data", shards, "--tokenizer", tokenizer, "--out", pretrained
    with launched([*launcher, "pretrain/run.py --config tiny", *paths]) as (ranks,):
        assert ranks.wait(PATIENCE) == 0
    assert results(pretrained)["acc"] > results(pretrained)["commonest_token_acc"]

    cli(
        "finetune --config tiny --data",
        pacs / "photo",
        "--val",
        pacs / "photo",
        "--backbone",
        pretrained,
        "--out",
        classifier,
    )
    assert results(classifier)["acc"] > 25  # chance is 20 ± 2; seeds and rounding give 28 to 41
    cli("visda --model", classifier, "--list", pacs / "cartoon.txt", "--out", tmp_path / "visda")
    assert results(tmp_path / "visda")["source_only"]["unknown"] == 120

    data = "--source", camvid / "day", "--target", camvid / "dusk_train", "--val", camvid / "dusk_dev"
    cli("uda --config tiny --ignore_label 11", *data, "--backbone", pretrained, "--out", segmenter)
    assert results(segmenter)["miou"] > 8  # calling every pixel a building gives under 3
