import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_ood import detector
from sklearn.covariance import OAS
from sklearn.metrics import roc_auc_score

from openset_eval import scores as scores_module
from openset_eval import source_statistics
from openset_eval.scores import FeatureScores, logit_scores
from openset_eval.source_statistics import SourceStatistics


def streamed(features, labels, classes):
    statistics = SourceStatistics.empty(len(features), classes, features.shape[1], features.device)
    for part in zip(*(tensor.split(37) for tensor in (features, labels, torch.randperm(len(labels)))), strict=True):
        statistics.add(*part)
    return statistics


def clusters(classes, images, width):
    centres, labels = 1 + torch.randn(classes, width), torch.arange(images) % classes
    return centres, centres[labels] + 0.5 * torch.randn(images, width) * torch.rand(width), labels


def test_logit_scores_are_pytorch_oods():
    logits = 3 * torch.randn(20, 6)
    ours = logit_scores(logits, known=5)
    oracles = {
        "max_softmax": detector.MaxSoftmax,
        "max_logit": detector.MaxLogit,
        "energy": detector.EnergyBased,
        "entropy": detector.Entropy,
    }
    for name, oracle in oracles.items():
        torch.testing.assert_close(ours[name].float(), oracle.score(logits[:, :5]))
    torch.testing.assert_close(ours["unknown_class"].float(), logits.softmax(1)[:, 5])
    assert "unknown_class" not in logit_scores(logits, known=6)


def test_feature_scores_are_pytorch_oods(monkeypatch):
    monkeypatch.setattr(scores_module, "shrunk", lambda covariance, samples: covariance)
    weight, features, labels = clusters(4, 600, 16)
    bias, queries = torch.randn(4), torch.randn(30, 16)
    ours = {
        name: score.float()
        for name, score in FeatureScores(streamed(features, labels, 4), weight, bias)(queries).items()
    }

    def theirs(oracle, scale=lambda x: x):
        return oracle.fit_features(scale(features), labels).predict_features(scale(queries)).float()

    close = {"rtol": 5e-3, "atol": 5e-3}
    torch.testing.assert_close(ours["knn"], theirs(detector.KNN(None, k=10)), **close)
    torch.testing.assert_close(ours["vim"], theirs(detector.ViM(None, 8, weight, bias)), **close)
    # pytorch-ood does not divide its covariance by the images, and halves the plain distance.
    torch.testing.assert_close(ours["mahalanobis"], 2 * 600 * theirs(detector.Mahalanobis(None), F.normalize), **close)
    torch.testing.assert_close(
        ours["relative_mahalanobis"], 600 * theirs(detector.RMD(None), F.normalize), rtol=1e-2, atol=0.5
    )


def test_shrunk_mahalanobis_is_scikit_learns():
    weight, features, labels = clusters(3, 45, 64)
    queries = torch.randn(10, 64)
    unit = F.normalize(features.double()).numpy()
    means = np.stack([unit[labels == label].mean(0) for label in range(3)])
    fitted = OAS(assume_centered=True).fit(unit - means[labels])
    expected = np.min([fitted.mahalanobis(F.normalize(queries).numpy() - mean) for mean in means], axis=0)
    ours = FeatureScores(streamed(features, labels, 3), weight, torch.zeros(3))(queries)
    np.testing.assert_allclose(ours["mahalanobis"], expected, rtol=1e-5)


@pytest.mark.parametrize(("classes", "images"), [(2, 2), (2, 6), (5, 15), (5, 350)])
def test_no_score_inverts_with_few_classes_or_images(classes, images):
    centres, features, labels = clusters(classes, images + 50, 384)
    weight = 0.05 * (centres - centres.mean(0))
    bias = -weight @ centres.mean(0)
    queries = torch.cat([features[images:], clusters(10, 50, 384)[1]])
    scores = FeatureScores(streamed(features[:images], labels[:images], classes), weight, bias)(queries)
    for name, score in (scores | logit_scores(F.linear(queries, weight, bias), classes)).items():
        assert roc_auc_score([0] * 50 + [1] * 50, score) > 0.9, name


def test_knn_knows_a_rare_class():
    centres, features, labels = clusters(2, 800, 64)
    kept = (labels == 0) | (torch.arange(800) < 8)
    queries = torch.cat([features[~kept][:50], clusters(10, 50, 64)[1]])
    scores = FeatureScores(streamed(features[kept], labels[kept], 2), centres, torch.zeros(2))(queries)
    assert roc_auc_score([0] * 50 + [1] * 50, scores["knn"]) > 0.95


def test_memory_does_not_grow_with_the_source(monkeypatch):
    monkeypatch.setattr(source_statistics, "BANK_SIZE", 20)
    _, features, labels = clusters(4, 600, 16)
    statistics = streamed(features, labels, 4)
    assert statistics.bank.shape == (20, 16) and statistics.class_counts.tolist() == [150] * 4
    assert (statistics.bank[:, None] == features).all(2).any(1).all()


@pytest.mark.parametrize(("width", "images", "kept"), [(768, 2100, 512), (384, 800, 192), (768, 100, 25)])
def test_vims_principal_space_is_the_papers_where_the_images_allow(width, images, kept):
    weight, features, labels = clusters(4, images, width)
    assert FeatureScores(streamed(features, labels, 4), weight, torch.zeros(4)).vim.principal_width == kept
