import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.interpolate import RectBivariateSpline
from torch.multiprocessing.reductions import StorageWeakRef

from beit_adapt import load_model
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import ARCHITECTURES, ModelConfig, SegmentHeadConfig, TokenHeadConfig
from beit_adapt.models.folder import Weights, write_folder
from beit_adapt.models.mit import MiT
from beit_adapt.models.networks import build_network
from beit_adapt.models.positions import position_bias, resize_table, table_rows
from beit_adapt.models.transfer import transfer, with_own_tables
from tests.support import randomized, relative_error

TINY = ModelConfig(replace(ARCHITECTURES["beit_tiny"], mask_token=True), (64, 64), TokenHeadConfig(20))


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts():
    with torch.device("meta"):
        beit = build_network(
            ModelConfig(replace(ARCHITECTURES["beit_b"], mask_token=True), (224, 224), TokenHeadConfig(8192))
        )
        daformer = build_network(ModelConfig(ARCHITECTURES["mit_b5"], (512, 512), SegmentHeadConfig(), ("class",) * 19))
    assert (count(beit), count(daformer.backbone), count(daformer.head)) == (91_965_776, 81_443_008, 3_712_275)


def test_beit_initialisation():
    blocks = build_network(TINY).backbone.blocks
    assert 0.0199 < blocks[0].mlp.fc1.weight.abs().max() <= 0.02
    assert blocks[0].mlp.fc1.weight.std().item() == pytest.approx(0.02 * 0.5396, rel=0.02)  # a normal cut at one std
    assert blocks[3].mlp.fc2.weight.abs().max().item() == pytest.approx(0.02 / 8**0.5, rel=0.01)


def geometric_knots(old, new):
    low, high = 0.01, 10
    for _ in range(80):
        ratio = (low + high) / 2
        low, high = (ratio, high) if sum(ratio**power for power in range(old - 1)) < new - 1 else (low, ratio)
    knots = np.cumsum(ratio ** np.arange(old - 1))
    return np.r_[-knots[::-1], 0, knots]


@pytest.mark.parametrize(("old", "new"), [(14, (24, 24)), (14, (32, 64)), (24, (14, 14)), (4, (6, 4))])
def test_table_resize_is_scipys_cubic_spline(old, new):
    table = torch.randn(table_rows((old, old)), 2)
    resized = resize_table(table, (old, old), new)
    spline = RectBivariateSpline(
        *(geometric_knots(old, side) for side in new), table[:-3, 1].view(2 * old - 1, -1).double()
    )
    expected = spline(*(np.arange(1 - side, side) for side in new))
    np.testing.assert_allclose(resized[:-3, 1], expected.ravel(), atol=1e-4)
    assert torch.equal(resized[-3:], table[-3:])


@pytest.mark.parametrize("name", ["beit_tiny", "mit_b0"])
@pytest.mark.parametrize("size", [(33, 47), (1, 9), (70, 20)])
def test_segmenters_take_any_size(name, size):
    model = build_network(ModelConfig(ARCHITECTURES[name], (64, 64), SegmentHeadConfig(channels=8), ("a", "b"))).eval()
    assert model(torch.rand(1, 3, *size)).shape == (1, 2, *size)


@pytest.mark.parametrize("name", ["beit_tiny", "mit_b0"])
def test_a_model_is_a_plain_module_after_inference_mode_and_casts(name):
    model = build_network(ModelConfig(ARCHITECTURES[name], (64, 64), SegmentHeadConfig(channels=8), ("a", "b"))).eval()
    images = torch.randint(256, (1, 3, 88, 104), dtype=torch.uint8)  # a size that no other test has cached
    with torch.inference_mode():
        expected = model(images)
    model(images).sum().backward()
    for dtype, tolerance in ((torch.float64, 1e-4), (torch.float16, 2e-2)):
        assert relative_error(model.to(dtype)(images).detach(), expected) < tolerance


def test_patch_14_gives_one_token_for_16_pixels():
    shape = replace(ARCHITECTURES["dinov2_s"], depth=1)
    model = build_network(ModelConfig(shape, (64, 64), SegmentHeadConfig(channels=8), ("a", "b")))
    assert model.decode(model.encode(torch.rand(1, 3, 64, 128)).levels).shape == (1, 2, 16, 32)


def test_folder_round_trip_and_version(tmp_path):
    model, images = randomized(build_network(TINY)), torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    write_folder(tmp_path / "model", model.config, model.state_dict())
    assert torch.equal(load_model(tmp_path)(images), model(images / 255))
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        load_model(tmp_path)


def test_copying_the_shared_table_changes_no_output_and_is_reported(capsys):
    source, images = randomized(build_network(TINY)), torch.rand(1, 3, 64, 64)
    shape = replace(with_own_tables(TINY.architecture), mask_token=False)
    moved = transfer(Weights(TINY, source.state_dict()), ModelConfig(shape, (64, 64)))
    assert torch.equal(moved.backbone(images).tokens, source.backbone(images).tokens)
    said = capsys.readouterr().out
    assert "copied the shared position table" in said and "dropped lm_head, mask_token" in said


def test_hidden_pixels_do_not_blow_up_an_untrained_mits_gradient():
    mit = MiT(ARCHITECTURES["mit_b0"])
    level = mit(torch.zeros(1, 3, 64, 64)).levels[-1]
    (level * torch.randn_like(level)).mean().backward()
    assert torch.nn.utils.get_total_norm([parameter.grad for parameter in mit.parameters()]) < 100


def test_only_the_latest_large_position_index_is_kept():
    indices = []
    for columns in (33, 34):
        table = torch.zeros(table_rows((32, columns)), 1, requires_grad=True)
        gather = position_bias(table, (32, columns), (32, columns)).grad_fn
        while not hasattr(gather, "_saved_index"):
            gather = gather.next_functions[0][0]
        indices.append(StorageWeakRef(gather._saved_index.untyped_storage()))
    del gather
    assert [index.expired() for index in indices] == [True, False]
