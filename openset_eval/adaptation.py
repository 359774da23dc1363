"""Label-free adaptation to the target: refit the class decision, and if asked, self-train on it and refit again.

The source model stays as it is, and so does its unknown score.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.hardware import inferring
from beit_adapt.models.networks import Classifier
from openset_eval.features import Reader, known_head
from openset_eval.predictions import predict
from openset_eval.refitting import refit
from openset_eval.self_training import choose_lessons, self_trained
from openset_eval.settings import VisdaSettings


def adapt(
    model: Classifier,
    image: Reader,
    views: Tensor,
    classes: np.ndarray,
    unknown_scores: np.ndarray,
    settings: VisdaSettings,
) -> tuple[np.ndarray, dict[str, Any]]:
    """The adapted classes, and an account of what happened. `views` and `classes` come from `predict`."""
    head = known_head(model)

    def refitted(features: Tensor) -> tuple[np.ndarray, str | None]:
        return ranks.from_first(lambda: refit(features, *head, classes, unknown_scores, settings.adaptation))

    adapted, objection = refitted(views)
    if objection:
        say(f"Adaptation was not used, because {objection}. The adapted predictions are the source model's.")
        return classes, {"used": False, "reason": objection}

    self_training_counts = False
    if settings.adaptation.epochs:
        lessons = ranks.from_first(lambda: choose_lessons(views, *head, adapted, unknown_scores))
        student = self_trained(model, image, lessons, settings)
        with inferring(student, settings.precision):
            learnt = predict(student, image, len(classes), settings).features
        assert learnt is not None
        # Alone, the student loses where the source model was already good. As further views it only gets a say.
        improved, objection = refitted(torch.cat([views, learnt], dim=1))
        if objection:
            say(f"Self-training was not used, because {objection}.")
        else:
            adapted, self_training_counts = improved, True
    changed = int((classes != adapted).sum())
    say(f"Adaptation changed {changed:,} of {len(classes):,} predictions.")
    return adapted, {"used": True, "self_trained": self_training_counts, "changed": changed}
