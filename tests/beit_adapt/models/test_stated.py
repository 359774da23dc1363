"""What other libraries state beside their weights is followed, or refused."""

import argparse
import json

import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

from beit_adapt import load_model
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import IMAGENET_MEAN, IMAGENET_STD
from tests.support import noise, randomized

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 32}


def timm_model(name="test_vit", **options):
    return randomized(timm.create_model(name, depth=1, img_size=32, **options))


def saved_by_timm(folder, name="test_vit", model_config=None, **options):
    theirs = timm_model(name, **options)
    save_for_hf(
        theirs, folder, model_config, model_args={"depth": 1, "img_size": 32} | options, safe_serialization=True
    )
    return theirs


def assert_same_logits(ours, theirs):
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(ours(images), theirs(ours.normalize(images)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"num_heads": 4}, {"global_pool": "avg"}, {"qk_norm": False, "act_layer": "gelu"}]
)
def test_timms_heads_come_from_its_architecture(options, tmp_path):
    theirs = saved_by_timm(tmp_path, **options)  # two heads of width 32
    assert_same_logits(load_model(tmp_path), theirs)


@pytest.mark.parametrize(
    ("given", "names"), [(["a", "b", "c"], ("a", "b", "c")), ({2: "c", 0: "a"}, ("a", "1", "c"))], ids=["list", "gaps"]
)
def test_timms_class_names_are_kept(given, names, tmp_path):
    saved_by_timm(tmp_path, model_config={"label_names": given}, num_classes=3)
    assert load_model(tmp_path).class_names == names


@pytest.mark.parametrize(
    "options", [{"global_pool": "max"}, {"fc_norm": True}, {"global_pool": "avg", "fc_norm": False}]
)
def test_a_head_that_pools_in_another_way_is_dropped(options, tmp_path):
    saved_by_timm(tmp_path, **options)
    assert load_model(tmp_path).config.kind == "backbone"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"act_layer": "relu"}, "act_layer"),
        ({"name": "vit_small_patch16_rope_ape_224"}, "rotary"),
        ({"name": "eva02_tiny_patch14_224", "use_rot_pos_emb": True}, "use_rot_pos_emb"),
    ],
)
def test_variants_that_leave_no_trace_in_the_tensors_are_refused(options, cause, tmp_path):
    saved_by_timm(tmp_path, **options)
    with pytest.raises(UserError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (hf.Data2VecVisionForImageClassification, {"use_relative_position_bias": True}),
        (hf.ViTForImageClassification, {"qkv_bias": False}),
    ],
)
def test_relatives_of_beit_and_vit_classify_alike(kind, options, tmp_path):
    theirs = randomized(kind(kind.config_class(**SMALL, **options)))
    theirs.save_pretrained(tmp_path)
    assert_same_logits(load_model(tmp_path), lambda images: theirs(images).logits)


def test_the_backbone_is_taken_from_an_autoencoder(tmp_path):
    theirs, images = randomized(hf.ViTForMaskedImageModeling(hf.ViTConfig(**SMALL))), torch.rand(2, 3, 32, 32)
    theirs.save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path).backbone(images).tokens, theirs.vit(images).last_hidden_state)


@pytest.mark.parametrize("kind", [hf.BeitModel, hf.Data2VecVisionModel])
def test_tables_that_transformers_misreads_are_refused(kind, tmp_path):
    options = SMALL | {"image_size": [32, 48], "use_relative_position_bias": True}
    kind(kind.config_class(**options)).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not square"):
        load_model(tmp_path)


def test_other_strides_are_refused(tmp_path):
    config = hf.SegformerConfig(hidden_sizes=[8, 16, 40, 64], depths=[1] * 4, strides=[2] * 4)
    hf.SegformerModel(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"config.json: strides is \[2, 2, 2, 2\]"):
        load_model(tmp_path)


@pytest.mark.parametrize("family", ["vit", "mit"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_normalize": False},
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5},
        {"image_mean": 0.0, "image_std": 0.3},
    ],
)
def test_normalisation_is_the_processors(family, options, tmp_path):
    mit = hf.SegformerConfig(hidden_sizes=[8, 16, 40, 64], depths=[1] * 4)
    (hf.ViTModel(hf.ViTConfig(**SMALL)) if family == "vit" else hf.SegformerModel(mit)).save_pretrained(tmp_path)
    processor, pixels = hf.ViTImageProcessor(do_resize=False, **options), noise(32, 32)
    processor.save_pretrained(tmp_path)
    found = load_model(tmp_path).normalize(torch.from_numpy(pixels).permute(2, 0, 1))
    torch.testing.assert_close(found, processor(pixels, return_tensors="pt").pixel_values[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["best.safetensors", "model.safetensors"])
def test_guesses_are_printed_and_a_file_corrects_them(name, tmp_path, capsys):
    theirs, notes = timm_model(), tmp_path / f"{name}.json"
    save_file(theirs.state_dict(), tmp_path / name)
    load_model(tmp_path / name)
    said = " ".join(capsys.readouterr().out.split())
    assert '"num_heads": 1' in said and '"global_pool": "token"' in said
    notes.write_text(json.dumps({"num_heads": 2, "mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}))
    ours = load_model(tmp_path / name)
    assert_same_logits(ours, theirs)
    assert ours.config.mean + ours.config.std == pytest.approx(IMAGENET_MEAN + IMAGENET_STD)
    notes.write_text('{"mean": 51}')  # the std that is left out keeps its own scale
    assert load_model(tmp_path / name).normalize(torch.ones(3, 1, 1)).flatten().tolist() == pytest.approx([1.6] * 3)
    mistakes = {"[1]": "keys and values", '{"std": [0]}': "std is"}
    for mistake, cause in (mistakes | {'{"num_heads": 3}': "3 heads", '{"num_heads": [2]}': "one number"}).items():
        notes.write_text(mistake)
        with pytest.raises(UserError, match=cause):
            load_model(tmp_path / name)


@pytest.mark.parametrize("flags", [{"mean": list(IMAGENET_MEAN)}, {"imagenet_default_mean_and_std": True}])
def test_a_training_checkpoint_states_its_own_settings(flags, tmp_path, capsys):
    trained, average = timm_model(), timm_model()
    weights = {"state_dict": trained.state_dict(), "state_dict_ema": average.state_dict()}
    torch.save(
        weights | {"arch": "hf-hub:timm/test_vit.own_tag", "args": argparse.Namespace(**flags)},
        tmp_path / "last.pth.tar",
    )
    ours = load_model(tmp_path / "last.pth.tar")
    assert_same_logits(ours, trained)
    assert ours.config.mean == IMAGENET_MEAN and "moving average" in " ".join(capsys.readouterr().out.split())


def test_timms_size_and_crop_flags_are_read(tmp_path):
    theirs, flags = (
        timm.create_model("test_vit", depth=1, img_size=(16, 64)),
        {"input_size": [3, 16, 64], "crop_pct": 1.0},
    )
    torch.save({"state_dict": theirs.state_dict(), "args": argparse.Namespace(**flags, std=[0.25])}, tmp_path / "a.pth")
    config = load_model(tmp_path / "a.pth").config
    assert (config.image_size, config.head.crop_ratio, config.std) == ((16, 64), 1.0, (0.25,) * 3)
