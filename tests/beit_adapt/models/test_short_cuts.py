"""Each faster layer against torch's own, in values and gradients."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from beit_adapt.hardware import pick_dtype
from beit_adapt.models.architectures import ARCHITECTURES, ClassHeadConfig, ModelConfig, SegmentHeadConfig
from beit_adapt.models.dilated import DilatedDepthwise
from beit_adapt.models.networks import build_network
from beit_adapt.models.products import Doubling, Patchwise, Pointwise
from beit_adapt.models.resizing import resize_features
from beit_adapt.packing import PackedWeights
from benchmarks.released_step import as_released
from tests.support import randomized, relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_same(ours, plain, inputs, parameters=()):
    leaves = [inputs.requires_grad_(), *parameters]
    found, expected = ours(inputs), plain(inputs)
    torch.testing.assert_close(found, expected)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, gradient) for result in (found, expected)))


@pytest.mark.parametrize("size", [(23, 40), (5, 18), (1, 1)])
@pytest.mark.parametrize("dilation", [6, 12, 18])
@pytest.mark.parametrize("compiling", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_tiles_and_shifts_give_the_dilated_convolution(device, compiling, dilation, size, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: compiling)
    layer = DilatedDepthwise(5, dilation).to(device, torch.float64)
    inputs = torch.randn(2, 5, *size).to(layer.weight)
    assert_same(layer, partial(nn.Conv2d.forward, layer), inputs, layer.parameters())


@pytest.mark.parametrize("make", [Pointwise, Doubling, partial(Patchwise, side=4)])
def test_products_are_their_convolutions(make):
    layer = make(5, 7).double()
    plain = partial(type(layer).__base__.forward, layer)
    assert_same(layer, plain, torch.randn(2, 5, 9, 14).double(), layer.parameters())


@pytest.mark.parametrize("size", [(12, 20), (7, 33), (3, 5), (2, 2)])
def test_resized_features(size):
    plain = partial(F.interpolate, size=size, mode="bilinear")
    assert_same(partial(resize_features, size=size), plain, torch.randn(2, 4, 3, 5).double())


@pytest.mark.parametrize("final_norm", [False, True])
def test_pooling_early_gives_the_mean_of_the_finished_patches(final_norm):
    shape = replace(ARCHITECTURES["beit_tiny"], final_norm=final_norm)
    model = randomized(build_network(ModelConfig(shape, (64, 64), ClassHeadConfig(), ("a", "b")))).double()

    def plain(images):
        return model.fc_norm(model.backbone(images).tokens[:, 1:].mean(1))

    assert_same(model.embed, plain, torch.randn(2, 3, 64, 64).double(), model.backbone.blocks.parameters())


@pytest.mark.skipif(pick_dtype("auto", torch.device("cpu")) != torch.bfloat16, reason="needs a CPU with bf16")
@pytest.mark.parametrize("bias", [False, True])
def test_packed_weights_give_the_same_products(bias):
    layer, inputs = nn.Linear(40, 24, bias), torch.randn(2, 40, 7).mT
    with torch.no_grad(), torch.autocast("cpu"), PackedWeights() as products:
        packed = layer(inputs)
        with torch.autocast("cpu", enabled=False):
            exact = layer(inputs)
    assert len(products.packed) == 1 and packed.dtype == torch.bfloat16
    assert torch.equal(exact, layer(inputs)) and relative_error(packed.float(), exact) < 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_the_head_under_autocast(device):
    config = ModelConfig(ARCHITECTURES["beit_tiny"], (64, 64), SegmentHeadConfig(channels=16), ("a", "b"))
    model, images = randomized(build_network(config)).to(device), torch.rand(2, 3, 80, 112, device=device)
    plain = as_released(deepcopy(model))
    with torch.autocast(device, torch.bfloat16):
        assert model.head.embed(model.pyramid(model.encode(images).levels)).dtype == torch.bfloat16
        found = model(images)
    expected = plain(images)
    assert relative_error(found.detach(), expected.detach()) < 0.03
    for logits in (found, expected):
        logits.square().mean().backward()
    gradients = (torch.cat([p.grad.flatten() for p in network.pyramid.parameters()]) for network in (model, plain))
    assert relative_error(*gradients) < 0.1
