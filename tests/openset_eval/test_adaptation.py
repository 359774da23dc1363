import numpy as np
import pytest
import torch
import torch.nn.functional as F

from openset_eval import adaptation
from openset_eval.adaptation import adapt
from openset_eval.settings import AdaptSettings


def shifted_clusters(classes, images, noise=1.4, shift=1.2):
    centres, labels = torch.randn(classes, 64), torch.arange(images) % classes
    features = centres[labels] + noise * torch.randn(images, 64)
    weight = centres + shift * torch.randn(classes, 64)  # a head that was fitted to another domain
    before = (features @ weight.T).argmax(1).numpy()
    return labels.numpy(), [
        features[:, None],
        weight,
        torch.zeros(classes),
        before,
        np.random.default_rng(0).random(images),
    ]


@pytest.mark.parametrize(("classes", "images"), [(5, 400), (200, 6000)])
def test_adaptation_mends_a_shifted_head(classes, images, monkeypatch):
    monkeypatch.setattr(adaptation, "MAX_GROUP", 3000)
    labels, inputs = shifted_clusters(classes, images)
    after, account = adapt(*inputs, AdaptSettings())
    assert account["used"] and (after == labels).mean() > (inputs[3] == labels).mean() + 0.03


@pytest.mark.parametrize(("classes", "images"), [(100, 120), (200, 3000), (1000, 6000)])
def test_adaptation_spares_a_head_that_already_fits(classes, images):
    labels, inputs = shifted_clusters(classes, images, noise=2.2, shift=0)
    after, _ = adapt(*inputs, AdaptSettings())
    assert (after == labels).mean() > (inputs[3] == labels).mean() - 0.005


def test_rare_classes_do_not_eat_into_common_ones():
    labels = torch.multinomial(torch.tensor([1, 0.4, 0.2, 0.1, 0.05]), 3000, replacement=True).numpy()
    centres = torch.eye(5, 64)
    features = centres[labels] + 0.45 * torch.randn(3000, 64)
    before = features[:, :5].argmax(1).numpy()  # the best head for classes of one size
    after, _ = adapt(
        features[:, None], centres, torch.zeros(5), before, np.random.default_rng(0).random(3000), AdaptSettings()
    )
    assert (after == labels).mean() > (before == labels).mean()


def gain(features, labels, weight, bias):
    before = F.linear(features, weight, bias).argmax(1).numpy()
    scores = np.random.default_rng(0).random(len(labels))
    after, _ = adapt(features[:, None], weight, bias, before, scores, AdaptSettings())
    return (after == labels.numpy()).mean() - (before == labels.numpy()).mean()


def test_a_target_with_a_few_of_the_classes_gains():
    """Its errors lie scattered over the others, so mending them leaves fewer classes in use."""
    centres, labels = torch.randn(300, 64), torch.arange(1500) % 30
    features = centres[labels] + 1.4 * torch.randn(1500, 64)
    assert gain(features, labels, centres + 1.2 * torch.randn(300, 64), torch.zeros(300)) > 0.1


def test_a_dominant_class_does_not_lose():
    centres, labels = torch.eye(2, 64), (torch.arange(2000) % 20 == 0).long()
    assert gain(centres[labels] + 0.45 * torch.randn(2000, 64), labels, centres, torch.zeros(2)) >= 0


def test_adaptation_steps_back_with_too_few_images():
    _, inputs = shifted_clusters(3, 99)
    after, account = adapt(*inputs, AdaptSettings())
    assert np.array_equal(after, inputs[3]) and "under 100 images" in account["reason"]


@pytest.mark.parametrize(("share", "used"), [(0.05, True), (0.2, False)])
def test_adaptation_steps_back_when_it_overturns_sure_predictions(share, used, monkeypatch):
    refit = lambda _, logits, *__: (logits.argmax(1) + (torch.rand(len(logits)) < share)) % 5  # noqa: E731
    monkeypatch.setattr(adaptation, "_refit", refit)
    _, inputs = shifted_clusters(5, 2000)
    after, account = adapt(*inputs, AdaptSettings())
    assert account["used"] == used != np.array_equal(after, inputs[3])


def test_unknown_images_neither_shape_the_classes_nor_count_as_sure():
    centres, labels = torch.randn(5, 64), torch.arange(1000) % 5
    features, weight = centres[labels] + 1.4 * torch.randn(1000, 64), centres + 1.2 * torch.randn(5, 64)
    # The unknown half lies near the next class, where the head's error takes it for this one.
    features[500:] += (centres.roll(-1, 0) - centres + 1.5 * (weight - centres))[labels[500:]]
    before = (features @ weight.T).argmax(1)
    after, _ = adapt(features[:, None], weight, torch.zeros(5), before.numpy(), np.arange(1000.0), AdaptSettings())
    assert (before == labels)[:500].float().mean() + 0.03 < (after == labels.numpy())[:500].mean() > 0.97


def test_clusters_that_are_not_classes_change_nothing():
    labels, styles = torch.arange(600) % 3, torch.arange(600) // 200
    labels = torch.where(torch.rand(600) < 0.6, styles, labels)  # each style leans to one class
    features = torch.cat([torch.eye(3)[labels], 20 * torch.eye(3)[styles]], 1) + 0.05 * torch.randn(600, 6)
    scores = np.random.default_rng(0).random(600)
    after, _ = adapt(features[:, None], torch.eye(3, 6), torch.zeros(3), labels.numpy(), scores, AdaptSettings())
    assert np.array_equal(after, labels)


def test_what_differs_between_views_loses_its_say():
    labels, (features, weight, *rest) = shifted_clusters(5, 1000)
    # Two more features hold each image's look. They hide the clusters, and vary a little from view to view.
    looks = 30 * (torch.randn(1000, 1, 2) + 0.1 * torch.randn(1000, 3, 2))
    views, weight = torch.cat([features.expand(-1, 3, -1), looks], dim=2), F.pad(weight, (0, 2))
    averaged, steadied = (
        (adapt(given, weight, *rest, AdaptSettings())[0] == labels).mean()
        for given in (views.mean(1, keepdim=True), views)
    )
    assert steadied > averaged + 0.03


def test_a_view_that_changes_the_classes_is_left_out():
    _, (features, *rest) = shifted_clusters(5, 400)
    mirrored = features.roll(1, 0)  # each image looks like one of the next class
    alone, beside = (adapt(torch.cat(views, 1), *rest, AdaptSettings()) for views in ([features], [features, mirrored]))
    assert beside[1]["changed"] and np.array_equal(alone[0], beside[0])
