"""The source, target and validation sets of one run, and the samples drawn from them."""

import numpy as np
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.data.image_sets import require_readable
from beit_adapt.data.order import SampleOrder, Stream
from beit_adapt.data.pixels import read_pixels
from beit_adapt.data.splits import kind_of
from beit_adapt.digests import checksum, digest, file_stamp
from beit_adapt.errors import DamagedImage, UserError
from beit_adapt.training.damage import DamageLog
from uda_seg.class_file import find_coding, nearby_class_file, scored_coding, with_ignored
from uda_seg.crops import Cropper
from uda_seg.label_statistics import damage, mask_checksums, pixel_counts, require_scorable, unseen_classes
from uda_seg.layouts import ImageSplit, LabelledSplit, detect_layout
from uda_seg.rare_classes import RareClassSampler, class_weights, sparsity_weight
from uda_seg.scales import describe_scales, usual_scale
from uda_seg.settings import AdaptationSettings


def _validation_set(settings: AdaptationSettings) -> LabelledSplit | None:
    if settings.val is not None:
        return LabelledSplit(settings.val, "val")
    if settings.target is not None and (layout := detect_layout(settings.target)).split_pattern:
        split = layout.split_pattern.format(split="val").replace("[^/]+", "*")
        if all(any((settings.target / folder).glob(split)) for folder in (layout.images, layout.labels)):
            return LabelledSplit(settings.target, "val")
    return None


def _has_own_validation_labels(target: ImageSplit) -> bool:
    beside_training = (target.root / target.layout.labels / target.part.parent).glob("*/")
    return bool(target.part.parts) and any(kind_of(folder.name) == "val" for folder in beside_training)


def _describe(source: LabelledSplit, target: ImageSplit | None, val: LabelledSplit | None) -> None:
    if target:
        say(f"{len(target):,} target images in {target.root / target.layout.images / target.part}.")
    for trained, use in ((source, "trained on with their labels"), (target, "adapted to")):
        if val and trained and (shared := len(val.places() & trained.places())):
            say(f"{shared:,} of the {len(val):,} images that are scored are also {use}.")


class Domains:
    def __init__(self, settings: AdaptationSettings) -> None:
        self.source = source = LabelledSplit(settings.source, "train")
        self.given_target = target = None if settings.target is None else ImageSplit(settings.target, "train")
        self.target = None if settings.method == "source_only" else target
        self.val = _validation_set(settings)
        _describe(source, self.target, self.val)
        counts = self._read_classes(settings)
        self._check_validation()
        self._make_croppers(settings)
        self._make_samplers(settings, counts)

    def _read_classes(self, settings: AdaptationSettings) -> np.ndarray:
        """Returns the (source images, classes + ignored) pixel counts."""
        source, labelled = self.source, filter(None, (self.source, self.val))
        self.coding = with_ignored(find_coding(source, settings.classes), settings.ignore_label, *labelled)
        self.class_file_checksum = " ".join(map(checksum, filter(None, (nearby_class_file(source), settings.classes))))
        meanings = self.coding.class_names, self.coding.as_pairs()
        self.identity = digest([source.names, self.target and self.target.names, meanings, mask_checksums(source)])
        self.source_coding = source.coding(self.coding)
        counts = pixel_counts(source, self.source_coding)
        # Rare-class sampling never draws these pairs, so training would not meet them.
        damaged = damage(source, self.source_coding, counts)
        DamageLog(settings.train.max_damaged_share).report(damaged, "training", len(source))
        self.unseen_classes = unseen_classes(source, self.source_coding, counts)
        return counts

    def _check_validation(self) -> None:
        if self.val is not None:
            self._score_on(self.val)
        elif self.given_target and _has_own_validation_labels(self.given_target):
            try:
                self._score_on(LabelledSplit(self.given_target.root, "val"))
            except UserError as cause:  # nobody asked for it, so it must not cost the run
                say(f"The target's validation split is not scored: {cause}")

    def _make_croppers(self, settings: AdaptationSettings) -> None:
        source, seen = self.source, self.given_target or self.val or self.source
        source_size = settings.source_size or source.layout.training_size(settings.hrda)
        benchmark_size = None if seen.layout is source.layout else seen.layout.training_size(settings.hrda)
        usual_size = benchmark_size or source_size
        self.target_size = settings.target_size or (min(usual_size) if isinstance(usual_size, tuple) else usual_size)
        describe_scales(usual_scale(source.images, source_size), usual_scale(seen.images, self.target_size))
        self.source_cropper, self.target_cropper = (
            Cropper(size, settings.crop_size, settings.augment.zoom, settings.augment.mirror)
            for size in (source_size, self.target_size)
        )
        self.margins = top, bottom, _ = settings.teacher.image_margins
        if self.target and self.target_size and top + bottom >= self.target_size:
            raise UserError(
                f"--teacher.image_margins {list(self.margins)} leaves no pseudo-labels in {self.target_size} rows. "
                "Scale them with --target_size."
            )

    def _make_samplers(self, settings: AdaptationSettings, counts: np.ndarray) -> None:
        source, rare, seed = self.source, settings.rare_classes, settings.train.seed
        is_own = not source.layout.ids
        self.rare_classes = (
            RareClassSampler(counts, rare.temperature, settings.crop_size, bounded=is_own) if rare.enabled else None
        )
        self.class_weights = class_weights(counts, settings.class_balance)
        if is_own:
            self.class_weights *= sparsity_weight(counts[counts[:, :-1].any(1)] if rare.enabled else counts)
        self.source_order = SampleOrder([len(source)], seed)
        self.target_order = SampleOrder([len(self.target or ())], seed, Stream.TARGET_ORDER)

    def _score_on(self, val: LabelledSplit) -> None:
        self.val_coding = scored_coding(val, self.coding, self.class_file_checksum)
        require_scorable(val, val.coding(self.val_coding))
        require_readable(lambda index: read_pixels(val.images[index]), len(val), map(file_stamp, val.images))
        self.val = val

    def sample(self, position: int) -> dict[str, Tensor]:
        wanted, index, pixels = None, self.source_order[position], 0.0
        if self.rare_classes is not None:
            (wanted, index), pixels = self.rare_classes.draw(), self.rare_classes.crop_pixels
        files = self.source.images[index], self.source.labels[index]
        source, labels = self.source_cropper.labelled(*files, self.source_coding, wanted, pixels)
        if self.target is None:
            return {"source": source, "labels": labels}
        try:
            path = self.target.images[self.target_order[position]]
            target, real, trusted = self.target_cropper.unlabelled(path, self.margins)
        except DamagedImage as cause:
            cause.among = "target", len(self.target)
            raise
        return {"source": source, "labels": labels, "target": target, "real": real, "trusted": trusted}
