"""Unknown scores. Higher always means more likely unknown."""

import torch
import torch.nn.functional as F
from torch import Tensor

from openset_eval.source_statistics import SourceStatistics

NEIGHBOURS = 10
IMAGES_PER_NEIGHBOUR, IMAGES_PER_DIRECTION = 5, 4  # the fewest, in the rarest class and in the source
VIM_WIDTH, VIM_PRINCIPAL_WIDTH = 768, 512  # the paper's, for ViT-B and wider
MIN_VARIANCE = 1e-10


def logit_scores(logits: Tensor, known: int) -> dict[str, Tensor]:
    """All but `unknown_class` see the known classes alone."""
    logits = logits.double()
    log_chances = logits[:, :known].log_softmax(1)
    scores = {
        "max_softmax": -log_chances.amax(1).exp(),
        "max_logit": -logits[:, :known].amax(1),
        "energy": -logits[:, :known].logsumexp(1),
        "entropy": -(log_chances.exp() * log_chances).sum(1),
    }
    return scores if logits.shape[1] == known else {"unknown_class": logits.softmax(1)[:, known]} | scores


def shrunk(covariance: Tensor, samples: float) -> Tensor:
    """Oracle approximating shrinkage (Chen et al. 2010). It fades as samples grow, and needs no second pass."""
    width = len(covariance)
    variance, mean_square = covariance.trace() / width, covariance.square().mean()
    share = ((mean_square + variance**2) / ((samples + 1) * (mean_square - variance**2 / width))).abs()
    share = share.nan_to_num(1).clamp(max=1)
    return (1 - share) * covariance + (share * variance + MIN_VARIANCE) * torch.eye(width).to(covariance)


def whitening(covariance: Tensor) -> Tensor:
    """Rows with this covariance, times the result, have the identity as theirs."""
    return torch.linalg.cholesky(covariance).inverse().T


class Gaussians:
    """Squared Mahalanobis distance to the nearest of some means that share a covariance."""

    def __init__(self, means: Tensor, covariance: Tensor) -> None:
        self.whitening = whitening(covariance)
        self.means = means @ self.whitening

    def __call__(self, features: Tensor) -> Tensor:
        return torch.cdist(features @ self.whitening, self.means).amin(1).square()


def _class_and_background(source: SourceStatistics) -> tuple[Gaussians, Gaussians]:
    """Mahalanobis++ (Mueller and Hein 2025), on unit features.

    The background's covariance is built from the classes' shrunk one. Shrinking the two apart inverts the relative
    score when there are few classes and images.
    """
    seen = source.class_counts > 0
    counts, total = source.class_counts[seen, None], float(source.class_counts.sum())
    means, centre = source.unit_class_sums[seen] / counts, source.unit_class_sums.sum(0, keepdim=True) / total
    within = shrunk((source.unit_products - (counts * means).T @ means) / total, total)
    between = (counts * (means - centre)).T @ (means - centre) / total
    return Gaussians(means, within), Gaussians(centre, within + between)


class NearestNeighbour:
    """Distance to the k-th nearest of the source's unit features."""

    def __init__(self, source: SourceStatistics) -> None:
        self.bank, counts = F.normalize(source.bank.double()), source.class_counts
        # A neighbour further out than the rarest class reaches in the bank would make that class look unknown.
        rarest = float(counts[counts > 0].min()) * len(self.bank) / float(counts.sum())
        self.k = max(1, min(NEIGHBOURS, int(rarest / IMAGES_PER_NEIGHBOUR)))

    def __call__(self, unit: Tensor) -> Tensor:
        similarity = (unit @ self.bank.T).topk(self.k).values[:, -1]
        return (2 - 2 * similarity).clamp(min=0).sqrt()


class ViM:
    """Wang et al. 2022. With few images the principal space is kept small, or it would leave no residual."""

    def __init__(self, source: SourceStatistics, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias, total = weight.double(), bias.double(), float(source.class_counts.sum())
        self.origin = -torch.linalg.pinv(self.weight) @ self.bias
        shift = torch.outer(source.sums / total, self.origin)
        moments = source.products / total - shift - shift.T + torch.outer(self.origin, self.origin)
        width = len(moments)
        usual_width = VIM_PRINCIPAL_WIDTH if width >= VIM_WIDTH else width // 2
        self.principal_width = min(usual_width, int(total) // IMAGES_PER_DIRECTION)
        self.residual_space = torch.linalg.eigh(moments).eigenvectors[:, : width - self.principal_width]
        bank = source.bank.double()
        usual_residual = self._residual(bank).mean().clamp(min=MIN_VARIANCE)
        self.residual_scale = self._logits(bank).amax(1).mean().abs() / usual_residual

    def _logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def _residual(self, features: Tensor) -> Tensor:
        return ((features - self.origin) @ self.residual_space).norm(dim=1)

    def __call__(self, features: Tensor) -> Tensor:
        return self.residual_scale * self._residual(features) - self._logits(features).logsumexp(1)


class FeatureScores:
    """`weight` and `bias` are the head's, for the known classes."""

    def __init__(self, source: SourceStatistics, weight: Tensor, bias: Tensor) -> None:
        self.classes, self.background = _class_and_background(source)
        self.knn, self.vim = NearestNeighbour(source), ViM(source, weight, bias)

    def __call__(self, features: Tensor) -> dict[str, Tensor]:
        features = features.double()  # which autocast leaves alone
        unit = F.normalize(features)
        nearest_class = self.classes(unit)
        return {
            "knn": self.knn(unit),
            "vim": self.vim(features),
            "mahalanobis": nearest_class,
            "relative_mahalanobis": nearest_class - self.background(unit),
        }
