import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from beit_adapt import load_model
from beit_adapt.models.decoders import fuse_scales
from beit_adapt.models.networks import HRDASegmenter, Segmenter
from beit_adapt.models.windows import Box
from tests.support import ROOT, noise, refusal, save, settings_for
from tests.uda_seg.small_steps import SHAPES, small_batch, small_segmenter, step_settings, take
from uda_seg.crops import Cropper
from uda_seg.domains import Domains
from uda_seg.step import AdaptationStep
from uda_seg.views import ContextAndDetail


def up(logits, size):
    return F.interpolate(logits, size, mode="bilinear")


def test_fusion_by_hand():
    """Context 4 and 8, detail 100 on the right half, and a weight of 1/2 that counts only there."""
    context, attention = torch.tensor([[[[4.0, 8.0]]]]), torch.full((1, 1, 1, 2), 0.5)
    fused = fuse_scales(context, attention, torch.full((1, 1, 2, 2), 100.0), Box(0, 2, 2, 2))
    # (1 - a) x context is 4 everywhere. up(a) is 0, 1/8, 3/8, 1/2, and meets detail in its last two columns.
    assert fused[0, 0].tolist() == [[4, 4, 4 + 37.5, 4 + 50]] * 2


class Worked(HRDASegmenter):
    """Its head gives every pixel of a view that view's mean, and the detail gets all the say."""

    def encode(self, images):
        return type("Features", (), {"levels": [images]})

    def decode(self, levels):
        return F.avg_pool2d(levels[0].mean((2, 3), keepdim=True).expand_as(levels[0]), 4)

    def fuse(self, context_levels, detail, box):
        return detail


def test_detail_windows_by_hand():
    """Windows 48 wide start at 0, 24 and 48. Their means over a ramp are 23.5, 47.5 and 71.5."""
    model, ramp = Worked(small_segmenter("mit", hrda=True).config), torch.arange(96.0).expand(1, 3, 64, 96)
    logits = model.coarse_logits(ramp, [])
    assert logits.shape == (1, 3, 16, 24)
    assert logits[0, 0].tolist() == [[23.5] * 6 + [35.5] * 6 + [59.5] * 6 + [71.5] * 6] * 16


@pytest.mark.parametrize("family", SHAPES)
def test_the_loss_is_nine_tenths_fused_and_one_tenth_detail(family):
    student, batch = small_segmenter(family, hrda=True), small_batch()
    random.seed(5)
    top, left, _, _ = ContextAndDetail(student, (64, 96)).window
    random.seed(5)
    found = take(AdaptationStep(student, step_settings("--method source_only")), batch).loss

    images, labels, window = batch["source"] / 255, batch["labels"].long(), np.s_[..., top : top + 32, left : left + 48]
    levels = student.pyramid(student.encode(F.avg_pool2d(images, 2)).levels)
    detail = student.decode(student.encode(images[window]).levels)
    inside, inserted = torch.zeros(8, 12), torch.zeros(2, 3, 16, 24)
    inside[top // 8 : top // 8 + 4, left // 8 : left // 8 + 6] = 1
    inserted[..., top // 4 : top // 4 + 8, left // 4 : left // 4 + 12] = detail
    weight = student.scale_attention(levels).sigmoid() * inside
    fused = up((1 - weight) * student.head(levels), (16, 24)) + up(weight, (16, 24)) * inserted
    losses = F.cross_entropy(up(fused, (64, 96)), labels), F.cross_entropy(up(detail, (32, 48)), labels[window])
    assert (top, left) != (0, 0) and found.item() == pytest.approx((0.9 * losses[0] + 0.1 * losses[1]).item(), rel=1e-4)


def test_windows_lie_on_multiples_of_8_and_reach_every_edge():
    student = small_segmenter("mit", hrda=True)
    tops, lefts, _, _ = zip(*(ContextAndDetail(student, (64, 96)).window for _ in range(300)), strict=True)
    assert (set(tops), set(lefts)) == (set(range(0, 33, 8)), set(range(0, 49, 8)))


@pytest.mark.parametrize("family", SHAPES)
def test_attention_loss_and_feature_distance_see_the_context_alone(family):
    student, batch = small_segmenter(family, hrda=True), small_batch()
    batch["labels"][0] = 2
    flags = "--feature_distance.classes [car,sky] --augment.jitter_chance 0 --augment.blur_chance 0"
    step, terms = AdaptationStep(student, step_settings(flags)), []
    step.frozen.load_state_dict(small_segmenter(family).backbone.state_dict())
    for seed in (0, 1):  # other windows
        random.seed(seed)
        torch.manual_seed(0)
        terms.append(take(step, batch).terms)
    assert terms[0]["source"] != terms[1]["source"]
    for name in ("attention", "feature_distance"):
        assert terms[0][name].item() == pytest.approx(terms[1][name].item(), rel=1e-5) and terms[0][name] != 0
    assert all(parameter.grad is not None for parameter in student.parameters())


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("size", [(33, 47), (1, 9), (150, 70)])
def test_any_size_is_segmented(family, size):
    assert small_segmenter(family, hrda=True).eval()(torch.rand(1, 3, *size)).shape == (1, 3, *size)


def test_without_a_say_for_detail_the_context_is_a_plain_segmenter():
    fused, images = small_segmenter("mit", hrda=True).eval(), torch.rand(1, 3, 64, 96)
    fused.scale_attention.classifier.bias.data.fill_(-1e4)
    plain = Segmenter(replace(fused.config, head=replace(fused.head_config, hrda=False))).eval()
    plain.load_state_dict(fused.state_dict(), strict=False)
    expected = up(plain.decode(plain.encode(F.avg_pool2d(images, 2)).levels), (16, 24))
    torch.testing.assert_close(fused(images), up(expected, (64, 96)), atol=1e-4, rtol=1e-4)


def test_a_published_checkpoints_layout_is_imported(tmp_path):
    stored = load_file(ROOT / "tests/reference/cdac_step.safetensors")
    student = {name.removeprefix("student."): tensor for name, tensor in stored.items() if name.startswith("student.")}
    tensors = {name.replace("decode_head.", "decode_head.head."): tensor for name, tensor in student.items()}
    for name, tensor in student.items():
        second = name.replace("aspp_modules.0.", "").replace("decode_head.", "decode_head.scale_attention.")
        if name.startswith("decode_head.") and not any(part in second for part in ("aspp_modules", "bottleneck")):
            tensors[second] = tensor + 1
    both = {f"{prefix}.{name}": tensor for prefix in ("model", "ema_model") for name, tensor in tensors.items()}
    torch.save({"meta": {}, "state_dict": both}, tmp_path / "latest.pth")

    model = load_model(tmp_path / "latest.pth")
    assert (model.config.image_size, model.head_config.shorter_side) == ((1024, 1024), 1024)
    assert isinstance(model, HRDASegmenter) and model.head_config.inference == "sliding"
    assert torch.equal(model.head.classifier.weight, student["decode_head.conv_seg.weight"])
    assert torch.equal(model.scale_attention.fuse.conv.weight, model.head.branches[0].conv.weight + 1)


def test_margins_are_marked_on_the_image_and_follow_the_crop(tmp_path):
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[3:76, 5:195] = 255
    path = save(pixels, tmp_path / "a.png")
    for _ in range(20):
        image, real, trusted = Cropper(None, (96, 128), 1.0).unlabelled(path, (3, 24, 5))
        assert real.all() and torch.equal(trusted, image[0] == 255)


def test_one_setting_doubles_the_benchmarks_sizes(tmp_path):
    for folder, name, pixels in (
        ("leftImg8bit", "a_leftImg8bit.png", noise(32, 64)),
        ("gtFine", "a_gtFine_labelIds.png", np.tile(np.uint8([7, 8]), (32, 32))),
    ):
        save(pixels, tmp_path / folder / "train/town" / name)
    data = "--source", tmp_path, "--target", tmp_path, "--out unused"
    domains = Domains(settings_for("uda --config gta_cdac_mit_b5 --hrda true", *data))
    assert (domains.source_cropper.size, domains.target_size) == ((1024, 2048), 1024)
    assert domains.sample(0)["target"].shape == (3, 1024, 1024) and domains.rare_classes.crop_pixels == 6000
    assert "multiples of 32" in refusal("uda --config tiny --hrda true --crop 100", *data)
