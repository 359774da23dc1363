import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from beit_adapt.data.order import Stream, seed_all
from beit_adapt.models.folder import write_folder
from beit_adapt.models.networks import build_network
from tests.support import refusal
from tests.uda_seg.small_steps import small_batch, small_segmenter, step_settings, take
from uda_seg.masked_consistency import cell_side, draw_hidden, encode_hidden
from uda_seg.settings import MaskedConsistencySettings
from uda_seg.step import AdaptationStep
from uda_seg.views import draw_views


def hide_and_encode(student, count, settings):
    images = torch.rand(count, 3, 64, 96)
    hidden = draw_hidden(images, cell_side(student, settings), settings)
    encode_hidden(images, hidden, draw_views(student, (64, 96)), settings)


@pytest.mark.parametrize("hrda", [False, True])
def test_mic_adds_its_own_term_and_leaves_the_others_alone(hrda, monkeypatch):
    monkeypatch.setattr(random, "randrange", lambda start, stop, step: step)  # HRDA's window, drawn after MIC's cells
    student, batch, found = small_segmenter("dinov2", hrda), small_batch(), []
    for flags in ("--mic.enabled false", "--mic.enabled true --mic.weight 0.5"):
        seed_all(0, Stream.MICRO_BATCH)
        found.append(take(AdaptationStep(student, step_settings(flags, "--teacher.threshold 0")), batch))
    base, with_mic = found
    assert all(torch.equal(term, with_mic.terms[name]) for name, term in base.terms.items())
    assert with_mic.loss == base.loss + 0.5 * with_mic.terms["masked"] > base.loss


def test_hidden_pixels_are_whole_cells_and_zero_after_normalisation():
    student, inputs = small_segmenter("beit"), []
    student.backbone.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    hide_and_encode(student, 20, MaskedConsistencySettings())
    hidden = F.avg_pool2d((inputs[0] == 0).all(1).float(), 32)
    assert set(hidden.unique().tolist()) == {0, 1} and 0.55 < hidden.mean() < 0.85


@pytest.mark.parametrize("family", ["beit", "dinov2"])
@pytest.mark.parametrize("masking", ["tokens", "blocks"])
@pytest.mark.parametrize("hrda", [False, True])
def test_hidden_tokens_become_the_mask_token(family, masking, hrda):
    config = small_segmenter(family, hrda).config
    shape = replace(config.architecture, mask_token=True, absolute_positions=False)
    student, inputs = build_network(replace(config, architecture=shape)), []
    student.backbone.blocks[0].register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    hide_and_encode(student, 12, MaskedConsistencySettings(masking=masking))
    masked = (inputs[0][:, student.backbone.prefix :] == student.backbone.mask_token).all(2)
    assert len(masked) == 12 * (1 + hrda) and 0.55 < masked[:12].float().mean() < 0.85


def test_blocks_hide_an_exact_count_in_larger_runs_than_tokens_do():
    random.seed(0)
    tokens, blocks = (
        draw_hidden(torch.empty(8, 3, 20, 30), 1, MaskedConsistencySettings(masking=kind))
        for kind in ("tokens", "blocks")
    )
    assert (blocks.sum((1, 2, 3)) == 420).all()
    assert blocks.diff().sum() < tokens.diff().sum() / 3


def test_with_nothing_hidden_the_loss_is_that_of_the_targets_pseudo_labels():
    student, batch = small_segmenter("mit"), small_batch()
    logits = student(batch["target"])
    confidence, pseudo = logits.softmax(1).max(1)
    flags = "--mic.enabled true --mic.share 0 --augment.jitter_chance 0 --augment.blur_chance 0 --teacher.threshold"
    found = take(AdaptationStep(student, step_settings(flags, confidence.median().item())), batch).terms["masked"]
    assert found.item() == pytest.approx(0.5 * F.cross_entropy(logits, pseudo).item(), rel=1e-3)


def test_with_source_the_first_half_learns_true_labels():
    student, batch = small_segmenter("mit"), small_batch()
    flags = "--mic.enabled true --mic.share 0 --mic.colour false --mic.with_source true --teacher.threshold 1"
    found = take(AdaptationStep(student, step_settings(flags)), batch).terms["masked"]
    logits = student(torch.stack([batch["source"][0], batch["target"][1]]))
    assert found.item() == pytest.approx(F.cross_entropy(logits[:1], batch["labels"][:1].long()).item() / 2, rel=1e-4)


def test_token_masking_needs_a_mask_token(trainers, tmp_path):
    model = small_segmenter("beit")
    write_folder(tmp_path / "model", model.config, model.state_dict())
    for backbone in ("mit_b0", tmp_path / "model"):
        flags = "--mic.enabled true --mic.masking tokens --backbone", backbone, "--out", tmp_path / "run"
        assert "needs a mask token" in refusal(trainers["uda"], *flags)
