"""Unknown scores. Higher always means more likely unknown."""

import torch
import torch.nn.functional as F
from torch import Tensor

from openset_eval.source_statistics import SourceStatistics

NEIGHBOURS = 10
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


class FeatureScores:
    """`weight` and `bias` are the head's, for the known classes."""

    def __init__(self, source: SourceStatistics, weight: Tensor, bias: Tensor) -> None:
        seen = source.class_counts > 0
        counts, total = source.class_counts[seen, None], float(source.class_counts.sum())

        # Mahalanobis++ (Mueller and Hein 2025), on unit features. The background covariance is built from the same
        # shrunk one: shrinking the two apart inverts the relative score when there are few classes and images.
        means, centre = source.unit_class_sums[seen] / counts, source.unit_class_sums.sum(0, keepdim=True) / total
        within = shrunk((source.unit_products - (counts * means).T @ means) / total, total)
        between = (counts * (means - centre)).T @ (means - centre) / total
        self.classes, self.background = Gaussians(means, within), Gaussians(centre, within + between)

        self.unit_bank = F.normalize(source.bank.double())
        # A neighbour further out than the rarest class reaches in the bank would make that class look unknown.
        rarest = float(counts.min()) * len(source.bank) / total
        self.neighbour = max(1, min(NEIGHBOURS, int(rarest / 5)))

        # ViM (Wang et al. 2022). With few images the principal space is kept small, or it would leave no residual.
        self.weight, self.bias = weight.double(), bias.double()
        self.origin = -torch.linalg.pinv(self.weight) @ self.bias
        shift = torch.outer(source.sums / total, self.origin)
        moments = source.products / total - shift - shift.T + torch.outer(self.origin, self.origin)
        width = len(moments)
        self.principal_width = min(512 if width >= 768 else width // 2, int(total) // 4)
        self.residual_space = torch.linalg.eigh(moments).eigenvectors[:, : width - self.principal_width]
        bank = source.bank.double()
        usual_residual = self._residual(bank).mean().clamp(min=MIN_VARIANCE)
        self.residual_scale = self._logits(bank).amax(1).mean().abs() / usual_residual

    def _logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def _residual(self, features: Tensor) -> Tensor:
        return ((features - self.origin) @ self.residual_space).norm(dim=1)

    def __call__(self, features: Tensor) -> dict[str, Tensor]:
        features = features.double()  # which autocast leaves alone
        unit = F.normalize(features)
        nearest_class = self.classes(unit)
        similarity = (unit @ self.unit_bank.T).topk(self.neighbour).values[:, -1]
        return {
            "knn": (2 - 2 * similarity).clamp(min=0).sqrt(),
            "vim": self.residual_scale * self._residual(features) - self._logits(features).logsumexp(1),
            "mahalanobis": nearest_class,
            "relative_mahalanobis": nearest_class - self.background(unit),
        }
