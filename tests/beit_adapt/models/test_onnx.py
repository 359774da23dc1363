import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from beit_adapt.models import onnx_export
from beit_adapt.models.architectures import (
    ARCHITECTURES,
    ClassHeadConfig,
    MiTConfig,
    ModelConfig,
    SegmentHeadConfig,
)
from beit_adapt.models.folder import write_folder
from beit_adapt.models.networks import build_network
from tests.support import ROOT, cli, randomized, refusal

BEIT = replace(ARCHITECTURES["beit_tiny"], depth=1, relative_positions="per_block")
DINOV2 = replace(ARCHITECTURES["dinov2_s"], depth=1, width=48, mlp_width=96, grid=(4, 4))
MIT = MiTConfig(depths=(1, 1, 1, 1), widths=(8, 16, 40, 64))
MODELS = {
    "beit_classifier": (BEIT, ClassHeadConfig()),
    "dinov2_classifier": (DINOV2, ClassHeadConfig("token")),
    "beit_segmenter": (BEIT, SegmentHeadConfig(channels=8)),
    "dinov2_segmenter": (DINOV2, SegmentHeadConfig("light", 8)),
    "mit_segmenter": (MIT, SegmentHeadConfig(channels=8)),
    "hrda": (DINOV2, SegmentHeadConfig("light", 8, hrda=True)),
}


def stored(name, folder):
    shape, head = MODELS[name]
    model = randomized(build_network(ModelConfig(shape, (64, 64), head, ("a", "b", "é"))))
    write_folder(folder, model.config, model.state_dict())
    return model


@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_gives_the_models_logits_at_sizes_that_the_export_never_saw(name, tmp_path):
    model, fixed = stored(name, tmp_path / "model"), name == "hrda"
    cli("export", tmp_path / "model", "--size [64,96]" * fixed, "--out", tmp_path / "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    for size in [(64, 96)] if fixed else [(33, 47), (201, 90), (64, 64), (20, 31)]:
        images = torch.rand(4, 3, *size)
        expected = model(images).detach().numpy()
        np.testing.assert_allclose(
            session.run(["logits"], {"images": images.numpy()})[0], expected, atol=1e-4 * np.abs(expected).max()
        )
    assert session.get_inputs()[0].shape == ["batch", 3, *((64, 96) if fixed else ("height", "width"))]
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == ["a", "b", "é"]
    assert bytes(ROOT) not in (tmp_path / "onnx/model.onnx").read_bytes()


def test_an_export_that_disagrees_is_not_kept(tmp_path, monkeypatch):
    stored("dinov2_segmenter", tmp_path / "model")
    monkeypatch.setattr(onnx_export, "_outputs", lambda model, images: [1.01 * model(images).numpy()])
    assert "off by 9.9e-03" in refusal("export", tmp_path / "model", "--size [32,32] --out", tmp_path / "onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_size_below_one_patch_is_refused(classifier, tmp_path):
    assert "a patch of 8 pixels" in refusal("export", classifier, "--size [4,64] --out", tmp_path)
