import json
from copy import deepcopy
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from beit_adapt import load_model
from beit_adapt.data.order import Stream, seed_all
from beit_adapt.models.backbone import Projection
from beit_adapt.models.importing import import_weights
from benchmarks.released_step import ReleasedStep
from tests.support import ROOT, randomized, relative_error
from tests.uda_seg.small_steps import SHAPES, small_batch, small_segmenter, step_settings, take
from uda_seg import mixing
from uda_seg import step as step_module
from uda_seg.attention_loss import attention_loss
from uda_seg.cross_attention import CrossDomainAttention
from uda_seg.mixing import class_mix_mask
from uda_seg.perturbations import PERTURBATIONS
from uda_seg.settings import TeacherSettings
from uda_seg.step import AdaptationStep
from uda_seg.teacher import Teacher

REFERENCE = ROOT / "tests/reference"


def recording(network):
    logits = []
    network.head.register_forward_hook(lambda module, inputs, output: logits.append(output))
    return logits


@pytest.mark.parametrize("weighting", ["paper", "released"])
def test_step_reproduces_the_released_code(weighting, tmp_path, monkeypatch):
    stored = load_file(REFERENCE / "cdac_step.safetensors")
    expected = json.loads((REFERENCE / "cdac_step.json").read_text())[weighting]

    def as_checkpoint(*prefixes):
        """Later prefixes overwrite earlier ones. The layout is that of a published DAFormer checkpoint."""
        tensors = {
            "model." + name.removeprefix(prefix): tensor
            for prefix in prefixes
            for name, tensor in stored.items()
            if name.startswith(prefix)
        }
        torch.save(
            {"meta": {"iter": 1}, "state_dict": tensors | {"ema_model.x": torch.zeros(1)}}, tmp_path / "latest.pth"
        )
        return tmp_path / "latest.pth"

    student = load_model(as_checkpoint("student.")).train()
    student.head.dropout.p = 0
    flags = f"""--cdac.weighting {weighting} --cdac.attention_weight 1 --feature_distance.classes ["6","7","8","9","10"]
        --teacher.threshold 0.968 --teacher.margins [15,120] --augment.jitter_chance 0 --augment.blur_chance 0"""
    step = AdaptationStep(student, step_settings(flags))
    step.teacher = Teacher(load_model(as_checkpoint("teacher.")), step.teacher.settings)
    step.frozen = load_model(as_checkpoint("student.", "frozen.")).backbone.requires_grad_(False)
    monkeypatch.setattr(step_module, "class_mix_mask", lambda labels: stored["input.mix_mask"].bool())
    student_logits, teacher_logits = recording(student), recording(step.teacher.network)

    batch = {"source": stored["input.source"], "target": stored["input.target"], "labels": stored["input.source_label"]}
    done = take(step, batch | dict.fromkeys(("real", "trusted"), torch.ones(2, 128, 128, dtype=torch.bool)))

    for name, logits in zip(("source", "mixed", "t2s", "s2t", "teacher"), student_logits + teacher_logits, strict=True):
        assert relative_error(logits.detach(), stored[f"logits.{name}"]) < 1e-5, name
    found = done.terms | {"total": done.loss}
    assert {name: found[name].item() for name in expected} == pytest.approx(expected, rel=1e-5)
    gradients = import_weights(as_checkpoint(f"grad_{weighting}.")).tensors
    ours, theirs = zip(
        *((p.grad.flatten(), gradients[name].flatten()) for name, p in student.named_parameters()), strict=True
    )
    assert relative_error(torch.cat(ours), torch.cat(theirs)) < 1e-3


@pytest.mark.parametrize("stop", [True, False])
def test_swapped_queries_get_no_gradient(stop):
    q, k, v = (torch.randn(4, 2, 5, 8, requires_grad=True) for _ in range(3))
    bias = torch.randn(1, 2, 5, 5)
    attended = CrossDomainAttention(2, True, True, stop).attend(Projection(q, k, v, bias, (2, 2), (2, 2), 1))
    t2s = (q[2:] @ k[:2].mT / 8**0.5 + bias).softmax(-1) @ v[:2]
    torch.testing.assert_close(attended[4:6], t2s)
    attended[4:].square().sum().backward()
    assert bool(q.grad.any()) != stop
    assert k.grad.all() and v.grad.all()


@pytest.mark.parametrize("family", SHAPES)
def test_without_cross_terms_the_loss_is_daformers(family, monkeypatch):
    student, batch = small_segmenter(family), small_batch()
    mask = batch["labels"] == 1
    monkeypatch.setattr(step_module, "class_mix_mask", lambda labels: mask)
    plain = "--augment.jitter_chance 0 --augment.blur_chance 0 --teacher.threshold 0.45"
    off = "--cdac.t2s false --cdac.s2t false --cdac.attention_weight 0"
    losses = [
        take(AdaptationStep(student, step_settings(f"{plain} {flags}")), batch).loss
        for flags in (off, "--method daformer")
    ]
    assert torch.equal(*losses)

    confidence, pseudo = student(batch["target"]).softmax(1).max(1)
    weight = torch.where(mask, 1, (confidence >= 0.45).float().mean())
    mixed = student(torch.where(mask[:, None], batch["source"], batch["target"]))
    by_hand = F.cross_entropy(student(batch["source"]), batch["labels"].long())
    by_hand += (weight * F.cross_entropy(mixed, torch.where(mask, 1, pseudo), reduction="none")).mean()
    assert losses[0].item() == pytest.approx(by_hand.item(), rel=1e-5)


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize(("t2s", "s2t"), [(True, True), (True, False), (False, True)])
def test_cross_streams_of_equal_images_are_self_attention(family, t2s, s2t):
    student, images = small_segmenter(family), torch.rand(2, 3, 64, 96)
    streams = student.encode(images.repeat(2, 1, 1, 1), CrossDomainAttention(2, t2s, s2t, True)).tokens
    torch.testing.assert_close(streams, student.encode(images).tokens.repeat(2 + t2s + s2t, 1, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", SHAPES)
def test_one_cross_stream_is_the_same_without_the_other(family):
    student, images = small_segmenter(family), torch.rand(4, 3, 64, 96)
    both, t2s, s2t = (
        student.encode(images, CrossDomainAttention(2, *on, True)).tokens for on in ((1, 1), (1, 0), (0, 1))
    )
    torch.testing.assert_close(torch.cat([t2s, s2t[4:]]), both, atol=1e-4, rtol=1e-4)


def test_prefix_tokens_stay_out_of_the_attention_loss():
    def block(prefix_value):
        torch.manual_seed(1)
        q, k = torch.randn(2, 2, 2, 7, 8)
        q[:, :, :3] = k[:, :, :3] = prefix_value
        return [Projection(q, k, k, None, (2, 2), (2, 2), 3)]

    mask = torch.tensor([[[True, False], [True, True]]])
    losses = [attention_loss([block(ours)[0].images(slice(1, 2))], block(-ours), mask) for ours in (0.0, 5.0)]
    assert losses[0] == losses[1] != 0


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("labels", [0, 255, None], ids=["no thing class", "all ignored", "mixed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_empty_terms_give_finite_gradients_for_every_parameter(family, labels, dtype):
    student = small_segmenter(family)
    step = AdaptationStep(student, step_settings("--feature_distance.classes [car] --teacher.threshold 1"))
    with torch.autocast("cpu", dtype):
        done = take(step, small_batch(labels))
    assert all(term.isfinite().all() for term in done.terms.values())
    assert all(parameter.grad.isfinite().all() for parameter in student.parameters())
    assert labels is None or done.terms["feature_distance"] == 0


def test_class_mix_pastes_half_of_the_micro_batchs_values():
    labels = torch.tensor([0, 3, 7, 9, 255]).view(1, 1, 5).repeat(200, 1, 1)
    labels[::2] = 0  # an image of one class draws among the others' too, and may get none
    chosen, alone = class_mix_mask(labels)[1::2, 0], class_mix_mask(labels)[::2, 0]
    assert (chosen.sum(1) == 3).all() and 0.45 < alone.float().mean() < 0.75
    assert ((chosen.float().mean(0) - 0.6).abs() < 0.15).all()


def test_teacher_averages_with_a_rising_momentum():
    student = small_segmenter("mit")
    teacher = Teacher(student, TeacherSettings(momentum=0.75))
    found = []
    for steps_taken in range(5):
        student.head.classifier.bias.data.fill_(steps_taken)
        teacher.follow(student, steps_taken)
        found.append(teacher.network.head.classifier.bias[0].item())
    assert found == pytest.approx([0, 0.5, 1, 1.5, 0.75 * 1.5 + 0.25 * 4])


def test_padding_gets_no_weight_and_is_not_counted():
    batch = small_batch()
    batch["real"][:, :, 48:] = False
    pseudo = Teacher(small_segmenter("mit"), TeacherSettings(threshold=0))(
        batch["target"], batch["real"], batch["trusted"]
    )
    assert torch.equal(pseudo.weight, batch["real"].float())


def test_perturbations():
    q, k = torch.randn(2, 2, 3, 40, 8)
    maps = PERTURBATIONS["random"]().attend(
        Projection(q, k, torch.eye(40).expand(2, 3, 40, 40), None, (5, 8), (5, 8), 0)
    )
    noise = 2 * maps - (q @ k.mT / 8**0.5).softmax(-1)
    torch.testing.assert_close(noise.sum(-1), torch.ones(2, 3, 40))
    assert noise.min() > 0 and noise.log().diff().std() < noise.log().std()  # a smooth distribution
    tokens = torch.tensor([[[0.0], [4.0]]])
    assert PERTURBATIONS["uniform"]().mlp_output(tokens).flatten().tolist() == [1, 3]


def test_the_attention_losss_gradient_survives_fp16():
    q, k, teacher_q = torch.randn(3, 2, 2, 1024, 16).half()
    mask, gradients = torch.rand(1, 32, 32) < 0.5, []
    for dtype in (torch.float16, torch.float32):
        ours = Projection(q.to(dtype, copy=True).requires_grad_(), k.to(dtype), k, None, (32, 32), (32, 32), 0)
        (256 * attention_loss([ours.images(slice(1, 2))], [ours._replace(q=teacher_q.to(dtype))], mask)).backward()
        gradients.append(ours.q.grad.float())
    assert relative_error(*gradients) < 0.01


@pytest.mark.parametrize("family", SHAPES)
def test_taking_maps_a_few_at_a_time_changes_nothing(family, monkeypatch):
    student, batch, gradients = small_segmenter(family), small_batch(), []
    for at_once in (1, 1 << 30):
        monkeypatch.setattr("beit_adapt.models.backbone.CPU_MAPS_AT_ONCE", at_once)
        monkeypatch.setattr("uda_seg.attention_loss.CPU_MAPS_AT_ONCE", at_once)
        seed_all(0, Stream.MICRO_BATCH)
        step = AdaptationStep(trained := deepcopy(student), step_settings("--cdac.attention_weight 100"))
        step.teacher.network.load_state_dict(randomized(deepcopy(student)).state_dict(), strict=False)
        with torch.autocast("cpu", torch.bfloat16):
            take(step, batch)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in trained.backbone.parameters()]))
    assert relative_error(*gradients) < 0.01


@pytest.mark.parametrize("pasted", [False, True])
def test_class_weights_apply_to_true_labels_alone(pasted, monkeypatch):
    monkeypatch.setattr(step_module, "class_mix_mask", lambda labels: torch.full_like(labels, pasted, dtype=torch.bool))
    student, batch, terms = small_segmenter("mit"), small_batch(), []
    settings = step_settings("--mic.enabled true --teacher.threshold 0")
    for weights in (None, torch.full((3,), 2.0)):
        seed_all(0, Stream.MICRO_BATCH)
        terms.append(take(AdaptationStep(deepcopy(student), settings, weights), batch).terms)
    ratios = {name: (terms[1][name] / terms[0][name]).item() for name in ("source", "t2s", "mixed", "s2t", "masked")}
    assert ratios == pytest.approx({"source": 2, "t2s": 2, "mixed": 1 + pasted, "s2t": 1 + pasted, "masked": 1})


def test_per_pixel_weights_keep_the_confident_pixels():
    student, batch = small_segmenter("mit"), small_batch()
    confidence = Teacher(student, TeacherSettings()).network(batch["target"]).softmax(1).amax(1)
    settings = TeacherSettings(threshold=confidence.median().item(), per_pixel=True)
    batch["trusted"][:, :5] = False
    weight = Teacher(student, settings)(batch["target"], batch["real"], batch["trusted"]).weight
    assert torch.equal(weight, ((confidence >= settings.threshold) & batch["trusted"]).float())


@pytest.mark.parametrize("family", SHAPES)
def test_the_step_equals_the_plain_one_for_every_backbone(family, monkeypatch):
    student, batch = small_segmenter(family), small_batch()
    student.head.classifier.weight.data *= 20  # so that some pixels are confident
    plain = ReleasedStep(deepcopy(student), [2], partial(torch.autocast, "cpu", enabled=False))
    flags = (
        "--augment.jitter_chance 0 --augment.blur_chance 0 --teacher.threshold 0.968 --feature_distance.classes [car]"
    )
    step = AdaptationStep(student, step_settings(flags))
    plain.student.load_state_dict(randomized(student, 0.02).train().state_dict())  # away from teacher and anchor
    mask = batch["labels"] == 1
    monkeypatch.setattr(step_module, "class_mix_mask", lambda labels: mask)

    done = take(step, batch)
    expected = plain.backward(batch["source"] / 255, batch["labels"].long(), batch["target"] / 255, mask)
    assert done.loss.item() == pytest.approx(expected, rel=1e-5)
    ours, theirs = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (student, plain.student))
    assert relative_error(ours, theirs) < 1e-3


@pytest.mark.parametrize("weighting", ["paper", "released"])
def test_no_stream_learns_pseudo_labels_on_padding(weighting, monkeypatch):
    monkeypatch.setattr(step_module, "class_mix_mask", lambda labels: torch.zeros_like(labels, dtype=torch.bool))
    step = AdaptationStep(small_segmenter("mit"), step_settings(f"--cdac.weighting {weighting} --teacher.threshold 0"))
    step.pixel_loss, batch = Mock(wraps=step.pixel_loss), small_batch()
    batch["real"][:, :, 48:] = False
    take(step, batch)
    _, mixed, _, s2t = (call.args[2] for call in step.pixel_loss.call_args_list)
    assert torch.equal(mixed, batch["real"].float()) and torch.equal(s2t, mixed)


def test_the_mixed_image_gets_daformers_jitter_and_blur(monkeypatch):
    jitter = Mock(side_effect=lambda images, *_, **__: images + 2)
    blur = Mock(side_effect=lambda images, *_: images + 4)
    monkeypatch.setattr(mixing, "jitter", jitter)
    monkeypatch.setattr(mixing, "gaussian_blur", blur)
    step, batch = AdaptationStep(small_segmenter("mit"), step_settings()), small_batch()
    seed_all(0, Stream.MICRO_BATCH)
    kinds = torch.stack([step.augment(batch)["mixed"].min().long() // 2 for _ in range(400)])
    assert (kinds.bincount() / 400).tolist() == pytest.approx([0.1, 0.4, 0.1, 0.4], abs=0.06)  # none, one, other, both
    assert jitter.call_args.args[1] == jitter.call_args.kwargs["hue"] == 0.2
    sigmas = [call.args[2][0] for call in blur.call_args_list]
    assert (min(sigmas), max(sigmas)) == pytest.approx((0.15, 1.15), abs=0.03)


@pytest.mark.parametrize(
    ("method", "ablation"),
    [
        ("daformer", "--perturbation random"),
        ("daformer", "--perturbation uniform"),
        ("cdac", "--cdac.stop_query_gradient false"),
    ],
)
def test_an_ablation_differs_from_its_baseline(method, ablation):
    student, batch, gradients = small_segmenter("mit"), small_batch(), []
    for flags in ("", "", ablation):
        seed_all(0, Stream.MICRO_BATCH)
        take(AdaptationStep(trained := deepcopy(student), step_settings("--method", method, flags)), batch)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in trained.parameters()]))
    assert relative_error(gradients[1], gradients[0]) < 1e-5 and relative_error(gradients[2], gradients[0]) > 1e-3
