"""Settings of open-set evaluation."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from beit_adapt.checks import Count, DataAddress, Existing, ModelName, ResultsFolder, Share
from beit_adapt.errors import UserError
from beit_adapt.settings import DeviceSettings

LogitScore = Literal["unknown_class", "max_softmax", "max_logit", "energy", "entropy"]
FeatureScore = Literal["knn", "vim", "mahalanobis", "relative_mahalanobis"]


@dataclass(kw_only=True)
class AdaptSettings:
    """Label-free adaptation to the target images."""

    rounds: Count = 3
    """Times that the target's class prototypes are refitted."""
    prototype_share: Share = 0.5
    """The prototypes' say in the decision, against the source model's logits."""
    neighbours: Count = 3
    """Nearest target images whose classes also count."""
    min_images: Count = 100
    """A smaller target is not adapted to. It would gain on average, but too often lose."""


@dataclass(kw_only=True)
class VisdaSettings(DeviceSettings):
    list: Existing
    """A list of `path label` lines (the labels are optional), or a data set's folder."""
    out: ResultsFolder
    """Folder for results.json and the submission files."""
    model: ModelName | None = None
    """A classifier to run on the images."""
    submission: Existing | None = None
    """A submission file to score in place of a model, or a folder that holds both files."""
    root: Existing | None = None
    """Where the list's paths start. Default: the list's folder."""
    known_classes: Count | None = None
    """Labels from this number on are unknown. Default: the model's classes, or 1000 for another tool's submission."""
    all_unknown: bool | None = None
    """Every image in the folder is unknown. Default: only those in a folder named imagenet-o."""
    source: DataAddress | None = None
    """The model's training data, or its saved source_statistics.npz. The feature scores need it."""
    score: LogitScore | FeatureScore | None = None
    """The submitted score. Default: mahalanobis with --source, and max_softmax without."""
    adapt: bool = False
    """Also adapt to the target images, and write adapt_pred.txt."""
    adaptation: AdaptSettings = field(default_factory=AdaptSettings)
    batch_size: Count = 32
    """Images in a forward pass."""

    def check(self) -> None:
        if (self.model is None) == (self.submission is None):
            raise UserError("Give either --model or --submission.")
        if self.submission is not None and (self.adapt or self.source or self.score):
            raise UserError("--adapt, --source and --score need --model; a --submission is scored as it is.")
        if self.all_unknown and not self.list.is_dir():
            raise UserError(f"--all_unknown is for a folder. In {self.list}, the labels say which images are unknown.")
        if self.source is None and self.score in get_args(FeatureScore):
            raise UserError(f"--score {self.score} needs --source, the images that the model was trained on.")
