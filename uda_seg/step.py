"""One adaptation step, in the order of the paper's Section 3 (Wang et al. 2023)."""

from collections.abc import Iterator
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor

from beit_adapt.data.colour import jitter
from beit_adapt.data.loader import Batch
from beit_adapt.models.networks import Segmenter, as_float
from beit_adapt.models.resizing import resize
from beit_adapt.models.windows import size_of
from beit_adapt.training.task import Pass
from uda_seg.attention_loss import attention_loss, weight_for_keys
from uda_seg.cross_attention import CrossDomainAttention
from uda_seg.feature_distance import feature_distance
from uda_seg.health import health_terms
from uda_seg.masked_consistency import cell_side, draw_hidden, encode_hidden
from uda_seg.masks import IGNORE
from uda_seg.mixing import class_mix_mask, disturb_colours
from uda_seg.perturbations import PERTURBATIONS
from uda_seg.relay import Relay
from uda_seg.settings import AdaptationSettings
from uda_seg.teacher import PseudoLabels, Teacher
from uda_seg.views import Prediction, draw_views


class AdaptationStep:
    def __init__(self, student: Segmenter, settings: AdaptationSettings, class_weights: Tensor | None = None) -> None:
        self.student, self.settings = student, settings
        self.class_weights = torch.ones(IGNORE + 1, device=student.device)
        if class_weights is not None:
            self.class_weights[: len(class_weights)] = class_weights
        adapts, crosses = settings.method != "source_only", settings.method == "cdac"
        self.teacher = Teacher(student, settings.teacher) if adapts else None
        self.t2s, self.s2t = crosses and settings.cdac.t2s, crosses and settings.cdac.s2t
        self.matches_attention = crosses and settings.cdac.attention_weight != 0

        distance = settings.feature_distance
        anchored = adapts and distance.weight > 0 and bool(distance.classes)
        self.frozen = deepcopy(student.backbone).requires_grad_(False).eval() if anchored else None
        self.anchored_classes = torch.tensor(
            list(map(student.class_names.index, distance.classes)), device=student.device
        )

    def pixel_loss(self, predictions: list[Prediction], labels: Tensor, weight: Tensor) -> Tensor:
        """Eqs. 2 to 4: cross-entropy at the labels' size, divided by all pixels, ignored ones included."""
        terms = []
        for logits, box, share in predictions:
            logits = resize(logits.float().contiguous(), (box.height, box.width))
            losses = F.cross_entropy(logits, box.cut(labels), ignore_index=IGNORE, reduction="none")
            terms.append(share * (losses * box.cut(weight)).mean())
        return torch.stack(terms).sum()

    def augment(self, batch: Batch, adapting: bool = True) -> Batch:
        """`batch` holds `source` and `target` (B, 3, H, W), and `labels`, `real` and `trusted` (B, H, W)."""
        colours, mic = self.settings.augment, self.settings.mic
        source, labels = as_float(batch["source"]), batch["labels"].long()
        if colours.source_jitter:
            source = jitter(source, colours.source_jitter)
        if self.teacher is None or not adapting:
            return {"source": source, "labels": labels}

        # Section 3.1: half of the source's classes are pasted over the target.
        target, from_source = as_float(batch["target"]), class_mix_mask(labels)  # M
        mixed = disturb_colours(torch.where(from_source[:, None], source, target), colours)
        batch = batch | {"source": source, "labels": labels, "target": target}
        batch |= {"mixed": mixed, "from_source": from_source}
        if mic.enabled:
            batch["to_hide"] = disturb_colours(target, colours) if mic.colour else target
            batch["hidden"] = draw_hidden(target, cell_side(self.student, mic), mic)
        return batch

    def passes(self, batch: Batch) -> Iterator[Pass]:
        """`batch` comes from `augment`."""
        student, settings = self.student, self.settings
        source, labels = batch["source"], batch["labels"]
        balance = self.class_weights[labels]  # on pseudo-labels it would make rare classes grow with every round
        views = draw_views(student, size_of(source))
        if self.teacher is None or "mixed" not in batch:
            loss = self.pixel_loss(views.predictions(student.encode(views(source)).levels), labels, balance)  # Eq. 2
            yield Pass(loss, {"source": loss})
            return

        # Section 3.1: the teacher labels the target's part of the mixed image.
        target, mixed, from_source, real = batch["target"], batch["mixed"], batch["from_source"], batch["real"]
        pseudo = self.teacher(target, real, batch["trusted"], source if self.matches_attention else None)
        mixed_labels = torch.where(from_source, labels, pseudo.labels)
        mixed_balance = torch.where(from_source, balance, 1.0)
        quality = torch.where(from_source, 1.0, pseudo.weight)  # q of Eq. 3

        # Section 3.2: all streams pass the backbone together, stacked on the batch axis.
        images = torch.cat([views(source), views(mixed)])
        rule, streams, per_stream = PERTURBATIONS[settings.perturbation](), ["source", "mixed"], len(images) // 2
        if self.t2s or self.s2t:
            rule = CrossDomainAttention(per_stream, self.t2s, self.s2t, settings.cdac.stop_query_gradient)
            streams = rule.streams
        features = student.encode(images, rule, self.matches_attention)

        # Section 3.3: the student attends in the mixed image as the teacher does in its two parts.
        backbone_losses, terms = [], {}
        if self.matches_attention:
            on_mixed = [block.images(slice(per_stream, per_stream + len(mixed))) for block in features.projections]
            terms["attention"] = attention_loss(on_mixed, pseudo.projections, from_source)  # Eq. 7
            weight = settings.cdac.attention_weight or weight_for_keys(on_mixed)
            backbone_losses.append(weight * terms["attention"])  # Eq. 8
            del on_mixed, features.projections[:], pseudo.projections[:]  # before the head, where memory peaks
        if self.frozen is not None:
            ours = features.levels[-1][: len(source)]
            anchor = self.frozen(student.fit(images[: len(source)])).levels[-1]
            terms["feature_distance"] = feature_distance(ours, anchor, labels, self.anchored_classes)
            backbone_losses.append(settings.feature_distance.weight * terms["feature_distance"])

        # The head takes one stream at a time, which is also how BatchNorm must see them.
        as_in_paper = settings.cdac.weighting == "paper"
        truths = {
            "source": (labels, balance),  # Eq. 2
            "mixed": (mixed_labels, mixed_balance * quality),  # Eq. 3
            "t2s": (labels, balance if as_in_paper else balance * quality),  # Eq. 4
            "s2t": (mixed_labels, mixed_balance * (quality if as_in_paper else from_source | real)),
        }
        relay = Relay(features.levels, len(streams))
        for stream, levels in zip(streams, relay.streams, strict=True):
            predictions = views.predictions(levels)
            loss = self.pixel_loss(predictions, *truths[stream])
            health = health_terms(pseudo, predictions[0].logits, from_source, real) if stream == "mixed" else {}
            has_twin = self.t2s if stream in ("source", "t2s") else self.s2t
            yield Pass(loss / 2 if has_twin else loss, {stream: loss} | health)  # Eq. 5
        yield Pass(sum(backbone_losses, relay.loss()), terms)
        if settings.mic.enabled:
            yield self._masked_pass(batch, pseudo, balance)

    def _masked_pass(self, batch: Batch, pseudo: PseudoLabels, balance: Tensor) -> Pass:
        """MIC (Hoyer et al. 2023): the same pseudo-labels, from a target image that is mostly hidden."""
        mic, images, labels, weight = self.settings.mic, batch["to_hide"], pseudo.labels, pseudo.weight
        if mic.with_source:
            is_source = (torch.arange(len(images), device=images.device) < len(images) // 2)[:, None, None]
            images = torch.where(is_source[:, None], batch["source"], images)
            labels, weight = torch.where(is_source, batch["labels"], labels), torch.where(is_source, balance, weight)
        views = draw_views(self.student, size_of(images))
        features = encode_hidden(images, batch["hidden"], views, mic)
        loss = self.pixel_loss(views.predictions(features.levels), labels, weight)
        return Pass(mic.weight * loss, {"masked": loss})
