"""One adaptation step, in the order of the paper's Section 3 (Wang et al. 2023)."""

from collections.abc import Iterator
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.data.colour import jitter
from beit_adapt.data.loader import Batch
from beit_adapt.models.decoders import resize
from beit_adapt.models.networks import Segmenter, as_float
from beit_adapt.training.task import Pass
from uda_seg.attention_loss import attention_loss, weight_for_keys
from uda_seg.cross_attention import CrossDomainAttention
from uda_seg.feature_distance import feature_distance
from uda_seg.health import health_terms
from uda_seg.masks import IGNORE
from uda_seg.mixing import class_mix_mask, disturb_colours, hide_cells
from uda_seg.perturbations import PERTURBATIONS
from uda_seg.settings import AdaptationSettings
from uda_seg.teacher import Teacher


class AdaptationStep:
    def __init__(self, student: Segmenter, settings: AdaptationSettings, class_weights: Tensor | None = None) -> None:
        self.student, self.settings = student, settings
        self.class_weights = None if class_weights is None else class_weights.to(student.device)
        adapts, crosses = settings.method != "source_only", settings.method == "cdac"
        self.teacher = Teacher(student, settings.teacher, self.class_weights) if adapts else None
        self.t2s, self.s2t = crosses and settings.cdac.t2s, crosses and settings.cdac.s2t
        self.matches_attention = crosses and settings.cdac.attention_weight != 0

        distance = settings.feature_distance
        anchored = adapts and distance.weight > 0 and bool(distance.classes)
        self.frozen = deepcopy(student.backbone).requires_grad_(False).eval() if anchored else None
        self.anchored_classes = torch.tensor(
            list(map(student.class_names.index, distance.classes)), device=student.device
        )

    def pixel_loss(self, logits: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        """Eqs. 2 to 4: cross-entropy at the labels' size, divided by all pixels, ignored ones included."""
        logits = resize(logits.float().contiguous(), labels.shape[-2:])
        losses = F.cross_entropy(logits, labels, self.class_weights, ignore_index=IGNORE, reduction="none")
        return (losses if weight is None else losses * weight).mean()

    def passes(self, batch: Batch, adapting: bool = True) -> Iterator[Pass]:
        """`batch` holds `source` and `target` (B, 3, H, W), and `labels` and `real` (B, H, W)."""
        student, settings = self.student, self.settings
        source, labels = as_float(batch["source"]), batch["labels"].long()
        if settings.augment.source_jitter:
            (source,) = jitter([source], settings.augment.source_jitter)
        if self.teacher is None or not adapting:
            loss = self.pixel_loss(student.decode(student.encode(source).levels), labels)  # Eq. 2
            yield Pass(loss, {"source": loss})
            return

        # Section 3.1: the teacher labels the target, and half of the source's classes are pasted over it.
        target = as_float(batch["target"])
        pseudo = self.teacher(target, batch["real"], source if self.matches_attention else None)
        from_source = class_mix_mask(labels)  # M
        mixed = disturb_colours(torch.where(from_source[:, None], source, target), settings.augment)
        mixed_labels = torch.where(from_source, labels, pseudo.labels)
        mixed_weight = torch.where(from_source, 1.0, pseudo.weight)  # q

        # Section 3.2: all streams pass the backbone together, stacked on the batch axis.
        rule, streams = PERTURBATIONS[settings.perturbation](), ["source", "mixed"]
        if self.t2s or self.s2t:
            rule = CrossDomainAttention(len(source), self.t2s, self.s2t, settings.cdac.stop_query_gradient)
            streams = rule.streams
        features = student.encode(torch.cat([source, mixed]), rule, self.matches_attention)
        parts = [level.split(len(source)) for level in features.levels]
        levels = {stream: [part[index] for part in parts] for index, stream in enumerate(streams)}

        # The head runs once for each stream, so that BatchNorm sees one stream at a time.
        logits = {stream: student.decode(levels[stream]) for stream in streams}
        as_in_paper = settings.cdac.weighting == "paper"
        guides = {
            "source": (labels, None),  # Eq. 2
            "mixed": (mixed_labels, mixed_weight),  # Eq. 3
            "t2s": (labels, None if as_in_paper else mixed_weight),  # Eq. 4
            "s2t": (mixed_labels, mixed_weight if as_in_paper else None),
        }
        terms = {stream: self.pixel_loss(logits[stream], *guides[stream]) for stream in streams}
        pairs = ([terms[name] for name in pair if name in terms] for pair in (("source", "t2s"), ("mixed", "s2t")))
        loss = torch.stack([torch.stack(pair).mean() for pair in pairs]).sum()  # Eq. 5

        # Section 3.3: the student attends in the mixed image as the teacher does in its two parts.
        if self.matches_attention:
            terms["attention"] = attention_loss(features.projections, pseudo.projections, from_source)  # Eq. 7
            weight = settings.cdac.attention_weight or weight_for_keys(features.projections)
            loss = loss + weight * terms["attention"]  # Eq. 8

        if self.frozen is not None:
            anchor = self.frozen(student.fit(source)).levels[-1]
            terms["feature_distance"] = feature_distance(levels["source"][-1], anchor, labels, self.anchored_classes)
            loss = loss + settings.feature_distance.weight * terms["feature_distance"]

        yield Pass(loss, terms | health_terms(pseudo, logits["mixed"], from_source))

        # MIC, if it is on: the same pseudo-labels, from a target image that is mostly hidden.
        if settings.mic.enabled:
            hidden = hide_cells(disturb_colours(target, settings.augment), student.mean, settings.mic)
            loss = self.pixel_loss(student.decode(student.encode(hidden).levels), pseudo.labels, pseudo.weight)
            yield Pass(settings.mic.weight * loss, {"masked": loss})
