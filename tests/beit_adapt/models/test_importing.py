"""Other libraries are the oracles: they write random weights, and we must compute what they do."""

import argparse
import os

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

from beit_adapt import load_model
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import ARCHITECTURES, ModelConfig
from beit_adapt.models.networks import Network
from beit_adapt.models.transfer import open_backbone
from tests.support import ROOT, Payload, cli, noise, randomized, refusal

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 96, "image_size": 48}
TIMM_SMALL = {"img_size": 48, "embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 7}
SEGFORMER = {"hidden_sizes": [8, 16, 40, 64], "depths": [1, 2, 1, 1]}


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def through_folder(theirs, folder):
    theirs.save_pretrained(folder)
    return load_model(folder)


def masked_beit(**positions):
    config = hf.BeitConfig(**SMALL | {"num_attention_heads": 2}, vocab_size=50, use_mask_token=True, **positions)
    return randomized(hf.BeitForMaskedImageModeling(config))


@pytest.mark.parametrize(
    "positions",
    [
        {"use_shared_relative_position_bias": True},
        {"use_absolute_position_embeddings": True, "layer_scale_init_value": 0.0},
    ],
)
def test_masked_beit_matches_transformers_in_and_out(positions, tmp_path):
    theirs = masked_beit(**positions)
    ours = through_folder(theirs, tmp_path / "theirs")
    images, indices = torch.rand(2, 3, 48, 48), torch.tensor([[0, 4, 5], [2, 3, 8]])
    masked, tokens = torch.zeros(2, 9, dtype=torch.bool).scatter(1, indices, True), torch.randint(50, (6,))
    expected = theirs(ours.normalize(images), bool_masked_pos=masked, labels=tokens)
    logits = ours(images, indices).flatten(0, 1)
    close(logits, expected.logits[masked])
    close(F.cross_entropy(logits, tokens), expected.loss)

    cli("export", tmp_path / "theirs", "--format transformers --out", tmp_path / "exported")
    exported = hf.BeitForMaskedImageModeling.from_pretrained(tmp_path / "exported")
    close(exported(ours.normalize(images), bool_masked_pos=masked).logits[masked], logits)
    cli("export", tmp_path / "theirs", "--format timm --out", tmp_path / "timm")
    backbone = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    close(backbone.forward_features(ours.normalize(images)), ours.backbone(ours.normalize(images)).tokens)


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.BeitForImageClassification(hf.BeitConfig(**SMALL, use_relative_position_bias=True, num_labels=7)),
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, num_labels=7)),
    ],
    ids=["beit", "vit"],
)
def test_classifiers_match_transformers_in_and_out(build, tmp_path):
    theirs, images = randomized(build()), torch.rand(2, 3, 48, 48)
    ours = through_folder(theirs, tmp_path / "theirs")
    inputs, logits = ours.normalize(images), ours(images)
    close(logits, theirs(inputs).logits)
    torch.save(theirs.state_dict(), tmp_path / "in_memory_names.pth")
    close(load_model(tmp_path / "in_memory_names.pth")(images), logits)

    for library in ("transformers", "timm"):
        cli("export", tmp_path / "theirs", "--format", library, "--out", tmp_path / library)
        close(load_model(tmp_path / library)(images), logits)
    close(hf.AutoModelForImageClassification.from_pretrained(tmp_path / "transformers")(inputs).logits, logits)
    close(timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()(inputs), logits)
    processed = hf.AutoImageProcessor.from_pretrained(tmp_path / "transformers")(noise(60, 90), return_tensors="pt")
    assert processed.pixel_values.shape == (1, 3, 48, 48)


def test_two_tensors_never_share_a_place(tmp_path):
    with pytest.raises(UserError, match="two tensors for layernorm"):
        through_folder(masked_beit(use_shared_relative_position_bias=True, use_mean_pooling=False), tmp_path)


@pytest.mark.parametrize(
    ("options", "refusing", "cause"),
    [
        ({"image_size": [32, 48], "hidden_size": 88, "intermediate_size": 240}, "transformers", "grid of (2, 3)"),
        ({"layer_norm_eps": 0.1}, "timm", "norm eps"),
    ],
)
def test_an_export_that_would_differ_is_refused(options, refusing, cause, tmp_path):
    ours = through_folder(randomized(hf.ViTForImageClassification(hf.ViTConfig(**SMALL | options))), tmp_path / "in")
    command = "export", tmp_path / "in", "--out", tmp_path / "out", "--format"
    assert cause in refusal(*command, refusing)
    if refusing != "timm":
        cli(*command, "timm")
        theirs, images = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True), torch.rand(1, 3, 32, 48)
        close(theirs.eval()(ours.normalize(images)), ours(images))


def test_an_export_fills_the_working_directory_in_place(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".partial-.contents").mkdir()  # as a killed export leaves it
    cli("export", classifier, "--format timm --out .")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_the_unknown_class_is_no_class_after_export(library, classifier, tmp_path):
    cli("export", classifier, "--format", library, "--out", tmp_path)
    before, after, images = load_model(classifier), load_model(tmp_path), torch.rand(2, 3, 32, 32)
    assert before.head_config.unknown_class
    assert (after.class_names, after.head_config) == (before.class_names, before.head_config)
    close(after(images), before(images))


def test_an_onnx_export_is_not_called_damaged(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x0a")
    for path in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(UserError, match="export for ONNX"):
            load_model(path)


@pytest.mark.parametrize("name", ["beit_base_patch16_224", "vit_base_patch16_224", "vit_small_patch14_reg4_dinov2"])
def test_timm_files_match_timm(name, tmp_path):
    side = 42 if "patch14" in name else 48
    theirs, images = (
        randomized(timm.create_model(name, **TIMM_SMALL | {"img_size": side})),
        torch.rand(2, 3, side, side),
    )
    save_file(theirs.state_dict(), tmp_path / "weights.safetensors")
    ours = load_model(tmp_path / "weights.safetensors")
    close(ours(images), theirs(ours.normalize(images)))


@pytest.mark.parametrize(("container", "prefix"), [("model", ""), ("module", "module."), ("state_dict", "backbone.")])
def test_microsofts_pretrained_layout(container, prefix, tmp_path):
    options = {"use_rel_pos_bias": False, "use_shared_rel_pos_bias": True, "global_pool": "token", "num_classes": 0}
    theirs, head = (
        randomized(timm.create_model("beit_base_patch16_224", **TIMM_SMALL | options)),
        torch.nn.Linear(128, 50),
    )
    tensors = theirs.state_dict() | head.state_dict(prefix="lm_head.") | {"mask_token": torch.randn(1, 1, 128)}
    tensors["rel_pos_bias.relative_position_index"] = torch.zeros(10, 10)
    content = {container: {prefix + name: value for name, value in tensors.items()}, "args": argparse.Namespace(lr=0.1)}
    torch.save(content, tmp_path / "beit.pth")
    ours, images = load_model(tmp_path / "beit.pth"), torch.rand(2, 3, 48, 48)
    close(ours(images), head(theirs.forward_features(ours.normalize(images))[:, 1:]))


@pytest.mark.parametrize("size", [(42, 42), (56, 98), (28, 28)])
@pytest.mark.parametrize("kind", [hf.Dinov2Model, hf.Dinov2WithRegistersModel])
def test_dinov2_matches_transformers_at_any_size(kind, size, tmp_path):
    theirs = randomized(kind(kind.config_class(**SMALL | {"image_size": 42}, patch_size=14)))
    inputs = torch.randn(2, 3, *size)
    close(through_folder(theirs, tmp_path).backbone(inputs).tokens, theirs(inputs).last_hidden_state)


@pytest.mark.download
def test_published_dinov2_matches_transformers():
    inputs = torch.randn(1, 3, 112, 154)
    expected = hf.AutoModel.from_pretrained("facebook/dinov2-small")(inputs).last_hidden_state
    close(load_model("facebook/dinov2-small").backbone(inputs).tokens, expected)


@pytest.mark.parametrize("kind", [hf.SegformerForImageClassification, hf.SegformerForSemanticSegmentation])
def test_mit_matches_transformers(kind, tmp_path):
    theirs, inputs = randomized(kind(hf.SegformerConfig(**SEGFORMER))), torch.randn(2, 3, 67, 90)
    torch.save(theirs.state_dict(), tmp_path / "in_memory_names.pth")
    expected = theirs.segformer(inputs, output_hidden_states=True).hidden_states
    for ours in (through_folder(theirs, tmp_path), load_model(tmp_path / "in_memory_names.pth")):
        for level, their_level in zip(ours.backbone(inputs).levels, expected, strict=True):
            close(level.flatten(), their_level.flatten() if their_level.ndim == 4 else their_level.mT.flatten())


@pytest.fixture
def mit_file(tmp_path):
    """As NVIDIA's mit_b*.pth: the encoder's own names, and an ImageNet head."""
    stored = load_file(ROOT / "tests/reference/cdac_step.safetensors")
    tensors = {
        name.removeprefix("frozen.backbone."): value for name, value in stored.items() if name.startswith("frozen.")
    }
    torch.save(tensors | {"head.weight": torch.zeros(1000, 32), "head.bias": torch.zeros(1000)}, tmp_path / "mit.pth")
    return tmp_path / "mit.pth"


def test_nvidias_layout_gives_a_backbone(mit_file):
    model = load_model(mit_file)
    assert (model.config.kind, model.config.architecture.depths) == ("backbone", (1, 2, 2, 1))
    assert torch.equal(model.backbone.stages[1].blocks[1].kv.weight, torch.load(mit_file)["block2.1.attn.kv.weight"])


def test_weights_of_another_size_are_refused(tmp_path):
    torch.save(Network(ModelConfig(ARCHITECTURES["mit_b0"], (64, 64))).state_dict(), tmp_path / "b0.pth")
    with pytest.raises(UserError, match=r"\(mit_b0\), but this recipe is for mit_b5"):
        open_backbone(str(tmp_path / "b0.pth"), "mit_b5")


@pytest.mark.parametrize("name", ["block3.1.mlp.fc2.bias", "patch_embed2.proj.weight", "norm4.weight"])
def test_a_missing_tensor_is_never_left_at_its_initial_value(name, mit_file):
    torch.save({key: value for key, value in torch.load(mit_file).items() if key != name}, mit_file)
    with pytest.raises(UserError, match=r"lacks|not a whole"):
        open_backbone(str(mit_file))


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cut short"),
        (b"<!DOCTYPE html><html>", "holds text"),
        (b"--2027-01-01 10:00:00--  https://", "holds text"),
    ],
)
def test_broken_downloads_are_named(suffix, content, cause, mit_file):
    path = mit_file.with_suffix(suffix)
    if suffix == ".safetensors":
        save_file(torch.load(mit_file), path)
    path.write_bytes(content or path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"{path.name}.*{cause}"):
        load_model(path)


def test_a_pickle_payload_runs_nothing(tmp_path):
    torch.save({"model": Payload(tmp_path / "ran")}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="allow-list"):
        load_model(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()
