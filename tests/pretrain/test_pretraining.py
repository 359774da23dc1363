import math
import random
from unittest.mock import Mock

import dall_e
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torch.distributions import Categorical, Laplace, kl_divergence
from torchvision.transforms import RandomResizedCrop

from beit_adapt.data.colour import apply_changes
from beit_adapt.data.images import to_tensor
from beit_adapt.data.loader import collate
from beit_adapt.data.masking import BlockMasker
from beit_adapt.errors import UserError
from beit_adapt.models.folder import write_folder
from beit_adapt.models.vit import ViT
from pretrain import tokenizer_files
from pretrain.settings import MaskSettings
from pretrain.task import PretrainTask
from pretrain.tokenizer import Tokenizer
from pretrain.tokenizer_files import open_tokenizer
from pretrain.tokenizer_task import TokenizerTask
from pretrain.views import draw_box, model_view, tokenizer_view
from tests.support import Payload, cli, metrics, noise, randomized, refusal, save, served, settings_for

SMALL = {"n_hid": 64, "n_blk_per_group": 1, "vocab_size": 512}


@given(st.integers(1, 24), st.integers(2, 24), st.floats(0.01, 1), st.integers(1, 64), st.integers(0, 999))
def test_masks_have_the_exact_count(rows, columns, share, min_block, seed):
    assume(count := round(share * rows * columns))
    random.seed(seed)
    positions = BlockMasker((rows, columns), count, min_block)().tolist()
    assert len(set(positions)) == len(positions) == count
    assert positions[0] >= 0 and positions[-1] < rows * columns


def test_the_papers_mask_is_75_patches_in_blocks_of_16_or_more():
    random.seed(0)
    masker = BlockMasker((14, 14), MaskSettings().count(196), MaskSettings().min_block)
    for _ in range(200):
        covered = set()
        for rectangle in masker.rectangles():
            assert len(rectangle) >= 16 or 75 - len(covered) < 20
            covered |= rectangle
        assert len(covered) == 75


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--mask.share 0.01", "masks 0 of 16 patches"),
        ("--mask.share 1", "masks 16 of 16"),
        ("--size 36", "patch size, 8"),
    ],
)
def test_impossible_masks_are_refused_at_start_up(flags, named, trainers, tmp_path):
    assert named in refusal(trainers["pretrain"], flags, "--out", tmp_path)


@pytest.mark.parametrize("learnt", ["own", "openai"])
def test_a_token_head_is_kept_only_under_its_tokenizer(learnt, trainers, openai_files, tmp_path):
    tokenizers = {"openai": openai_files}
    for name in ("own", "other"):  # all three have one size
        tokenizer = Tokenizer(open_tokenizer(str(openai_files)).config)
        write_folder(tokenizers.setdefault(name, tmp_path / name), tokenizer.config, tokenizer.state_dict())

    def model(name, *flags):
        settings = settings_for(trainers["pretrain"], "--out unused --tokenizer", tokenizers[name], *flags)
        return PretrainTask(settings, torch.device("cpu")).model

    start = model(learnt)
    write_folder(tmp_path / "start", start.config, start.state_dict())
    heads = {name: model(name, "--backbone", tmp_path / "start").lm_head.weight for name in tokenizers}
    assert [name for name, head in heads.items() if torch.equal(head, start.lm_head.weight)] == [learnt]


def test_both_views_show_one_crop_with_one_token_a_patch(trainers):
    settings = settings_for(trainers["pretrain"], "--backbone beit_b --size 96 --out unused")
    sample = PretrainTask(settings, torch.device("cpu")).sample(0)
    assert sample["image"].shape == (3, 96, 96) and sample["small_image"].shape == (3, 48, 48)
    assert (torch.nn.functional.avg_pool2d(sample["image"].float(), 2) - sample["small_image"]).abs().mean() < 2


def test_blocks_have_aspect_ratios_from_a_third_to_three():
    random.seed(0)
    firsts = (torch.tensor(list(BlockMasker((40, 40), 400, 200).rectangles()[0])) for _ in range(200))
    aspects = [len((patches // 40).unique()) / len((patches % 40).unique()) for patches in firsts]
    assert (min(aspects), max(aspects)) == pytest.approx((0.3, 1 / 0.3), rel=0.15)


def test_crops_are_drawn_as_torchvisions():
    random.seed(0)
    image = torch.empty(3, 300, 400)
    boxes, mirrored = zip(*(draw_box(image, 0.08) for _ in range(2000)), strict=True)
    theirs = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    for ours, expected in zip(torch.tensor(boxes).T, torch.tensor(theirs).T, strict=True):  # top, left, height, width
        assert ks_2samp(ours, expected).pvalue > 0.001
    assert 900 < sum(mirrored) < 1100


@pytest.mark.parametrize("cached", [False, True])
def test_the_loss_is_over_the_masked_patches_of_the_recoloured_views(cached, trainers):
    task = PretrainTask(settings_for(trainers["pretrain"], "--out unused"), torch.device("cpu"))
    model, batch = randomized(task.model), collate([task.sample(position) for position in range(4)])
    images, small_images = apply_changes([batch["image"] / 255, batch["small_image"] / 255], batch["changes"])
    tokens, positions = task.tokenizer(small_images), batch["positions"]
    expected = torch.nn.functional.cross_entropy(model(images, positions).mT, tokens.gather(1, positions))
    if cached:
        del batch["small_image"]
        batch["tokens"] = tokens
    assert next(task.passes(batch, 0)).loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_the_tokenizers_loss_is_the_negative_evidence_bound(trainers, monkeypatch):
    settings = settings_for(trainers["tokenizer"], "--train.steps 100 --usage_weight 0.5 --out unused")
    task, images = TokenizerTask(settings, torch.device("cpu")), torch.rand(3, 3, 16, 16)
    location, log_scale = torch.randn(2, 3, 3, 16, 16)
    monkeypatch.setattr(task.model, "decode", lambda *_: (location, log_scale))
    monkeypatch.setattr("torch.nn.functional.gumbel_softmax", relax := Mock())
    *_, done = (next(task.passes({"image": images}, step)) for step in (0, 25, 50))
    last = settings.final_temperature
    assert [call.kwargs["tau"] for call in relax.call_args_list] == pytest.approx([1, (1 + last) / 2, last])

    logits = task.model.logits(images).flatten(0, 1)
    posterior, uniform = Categorical(logits=logits), Categorical(torch.ones(settings.vocab_size))
    reconstruction = -Laplace(location, log_scale.exp()).log_prob((0.8 * images + 0.1).logit()).mean() - math.log(2)
    kl = kl_divergence(posterior, uniform).mean()
    imbalance = kl_divergence(Categorical(posterior.probs.mean(0)), uniform)
    torch.testing.assert_close(done.terms, {"reconstruction": reconstruction, "kl": kl, "imbalance": imbalance})
    torch.testing.assert_close(done.loss, reconstruction + settings.kl_weight * kl / (3 * 8 * 8) + 0.5 * imbalance)


@pytest.fixture(scope="module")
def openai_files(tmp_path_factory):
    """Whole-module pickles, as OpenAI's are."""
    folder = tmp_path_factory.mktemp("dall-e")
    for name, module in {"encoder": dall_e.Encoder(**SMALL), "decoder": dall_e.Decoder(**SMALL)}.items():
        torch.save(module, folder / f"{name}.pkl")
    return folder


def test_our_path_gives_the_plain_encoders_tokens_and_pictures(openai_files):
    encoder, decoder = (torch.load(openai_files / f"{name}.pkl", weights_only=False) for name in ("encoder", "decoder"))
    ours = open_tokenizer(str(openai_files / "encoder.pkl"))
    ours.encoder.to(memory_format=torch.channels_last)
    images, positions = torch.rand(3, 3, 48, 48), torch.rand(3, 36).argsort()[:, :14]
    expected = encoder(dall_e.map_pixels(images)).argmax(1)
    assert len(expected.unique()) > 1
    assert torch.equal(ours(images, positions), expected.flatten(1).gather(1, positions))
    codes = torch.nn.functional.one_hot(expected, 512).permute(0, 3, 1, 2).float()
    torch.testing.assert_close(ours.paint(expected.flatten(1), 6), dall_e.unmap_pixels(decoder(codes)[:, :3].sigmoid()))


def test_wrong_tokenizer_files_are_named(openai_files, classifier, tmp_path):
    torch.save(Payload(tmp_path / "ran"), tmp_path / "payload.pkl")
    (tmp_path / "page.pkl").write_text("<!DOCTYPE html><html>Not found</html>")
    causes = {
        openai_files / "decoder.pkl": "holds DALL-E's decoder, but DALL-E's encoder",
        tmp_path / "payload.pkl": "allow-list",
        tmp_path / "page.pkl": "holds text",
        classifier: "holds a classifier, but a tokenizer",
    }
    for path, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            open_tokenizer(str(path))
    assert not (tmp_path / "ran").exists()


def test_openais_files_are_fetched_once(openai_files, trainers, tmp_path, monkeypatch):
    monkeypatch.setenv("BEIT_ADAPT_CACHE", str(tmp_path / "cache"))
    with served(openai_files) as url:
        monkeypatch.setattr(tokenizer_files, "OPENAI_URL", f"{url}/missing")
        with pytest.raises(UserError, match="could not fetch"):
            open_tokenizer("dall-e")
        monkeypatch.setattr(tokenizer_files, "OPENAI_URL", url)
        open_tokenizer("dall-e")
    cli(trainers["pretrain"], "--tokenizer dall-e --out", tmp_path / "run")
    assert Image.open(tmp_path / "run/filling_in.png").width == 988  # four columns


@pytest.mark.data
def test_full_size_beit_overfits_one_batch(real_data, without_reports, tmp_path, monkeypatch, capsys):
    torch.save(dall_e.Encoder(), tmp_path / "encoder.pkl")
    cli("shard", real_data / "imagenet/images", "--out", tmp_path / "shards")
    sample, fixed = PretrainTask.sample, {}
    monkeypatch.setattr(
        PretrainTask, "sample", lambda task, position: fixed.setdefault("sample", sample(task, position))
    )
    features, fixed_features = Tokenizer.features, []

    def features_once(tokenizer, mapped):
        if not fixed_features:
            fixed_features.append(features(tokenizer, mapped))
        return fixed_features[0]

    monkeypatch.setattr(Tokenizer, "features", features_once)  # the image never changes
    monkeypatch.setattr("pretrain.unlabelled_task.MAX_TRAINING_IMAGES_SCORED", 1)
    flags = "--jitter 0 --drop_path 0 --train.batch_size 1 --train.lr_batch_size null"
    # Masked patches differ only through the position table, which starts at zero and has to move by whole units.
    # So it learns at 0.1, and all else at 2e-4.
    monkeypatch.setattr(ViT, "layers", lambda vit: [[p for name, p in vit.named_parameters() if "table" not in name]])
    flags += " --train.lr 0.1 --train.min_lr 0.1 --train.layer_decay 0.002 --train.head_lr_scale 0.002 --train.steps 50"
    paths = "--data", tmp_path / "shards", "--tokenizer", tmp_path / "encoder.pkl", "--out", tmp_path / "run"
    cli("pretrain --config beit_b_visda --train.log_every 1", flags, *paths)
    first, second, *_, last = metrics(tmp_path / "run")
    assert "91,965,776 parameters" in capsys.readouterr().out
    assert first["loss"] == pytest.approx(9.01, abs=0.4) and last["loss"] < 0.3
    assert second["train_acc"] < 90 < last["train_acc"]  # one step finds the batch's commonest token, and no more


def test_half_precision_finds_the_token_that_an_fp32_last_layer_would(openai_files):
    tokenizer, images = open_tokenizer(str(openai_files)), torch.rand(2, 3, 128, 128)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(tokenizer(images), tokenizer.logits(images).argmax(-1))


@pytest.mark.parametrize("size", [(90, 70), (300, 410)])
def test_views_have_pillows_filters(size):
    image = Image.fromarray(noise(*size))
    for render, side, kind in ((model_view, 224, Image.BICUBIC), (tokenizer_view, 112, Image.LANCZOS)):
        difference = render(to_tensor(image), side).float() - to_tensor(image.resize((side, side), kind))
        assert difference.abs().mean() < 0.7


@pytest.mark.parametrize("blank", [False, True])
def test_one_token_for_everything_is_warned_of(blank, tmp_path, capsys):
    for number in range(4):
        save(Image.fromarray(noise(8, 8, number) * (not blank)).resize((64, 64)), tmp_path / f"images/{number}.png")
    common = "--config tiny --train.steps 2 --train.log_every 1 --train.batch_size 4 --data", tmp_path / "images"
    for command in ("tokenizer --train.lr 1e-5 --size 64",), ("pretrain --size 128 --tokenizer", tmp_path / "0"):
        cli(*command, *common, "--out", tmp_path / str(len(command) - 1))
        assert capsys.readouterr().out.count("get the same token") == blank


def test_a_fixed_encoder_gives_the_tokens_of_autocast(tokenizer):
    plain, fixed, images = open_tokenizer(str(tokenizer)), open_tokenizer(str(tokenizer)), torch.rand(3, 3, 32, 32)
    fixed.fix_encoder(images.device, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fixed.features(images), plain.features(images)) and torch.equal(fixed(images), plain(images))
