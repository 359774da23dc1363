"""Every stage in turn, each starting from the one before."""

import pytest
import torch
from PIL import Image

from tests.support import BIN, PATIENCE, cli, free_port, launched, results


def test_the_demo_learns_at_every_stage(tmp_path, capsys):
    cli("demo --out", tmp_path)
    found = results(tmp_path)
    baselines = found["baselines"]
    assert found["token_acc"] > baselines["token_acc"]
    assert found["acc"] >= 2 * baselines["acc"] and found["auroc"] > 70
    assert found["miou"] > baselines["miou"]
    assert "The data is drawn" in capsys.readouterr().out
    assert Image.open(tmp_path / "predictions.png").width > 1000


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
    assert results(classifier)["acc"] > 30  # chance is 20
    cli("visda --model", classifier, "--list", pacs / "cartoon.txt", "--out", tmp_path / "visda")
    assert results(tmp_path / "visda")["source_only"]["unknown"] == 120

    data = "--source", camvid / "day", "--target", camvid / "dusk_train", "--val", camvid / "dusk_dev"
    cli("uda --config tiny --ignore_label 11", *data, "--backbone", pretrained, "--out", segmenter)
    assert results(segmenter)["miou"] > 8  # calling every pixel a building gives under 3
