"""The source, target and validation sets of one run, and the samples drawn from them."""

from torch import Tensor

from beit_adapt.console import say
from beit_adapt.data.image_sets import require_readable
from beit_adapt.data.order import SampleOrder, Stream
from beit_adapt.data.pixels import read_pixels
from beit_adapt.data.splits import kind_of
from beit_adapt.errors import DamagedImage, UserError
from beit_adapt.files import checksum, digest, file_stamp
from beit_adapt.training.damage import DamageLog
from uda_seg.class_file import find_coding, nearby_class_file, scored_coding, with_ignored
from uda_seg.crops import Cropper
from uda_seg.label_statistics import damage, mask_checksums, pixel_counts, require_scorable, unseen_classes
from uda_seg.layouts import ImageSplit, LabelledSplit
from uda_seg.rare_classes import RareClassSampler, class_weights, sparsity_weight
from uda_seg.scales import describe_scales, usual_scale
from uda_seg.settings import AdaptationSettings


def _has_validation_labels(target: ImageSplit) -> bool:
    folders = [target.root / target.layout.images, target.root / target.layout.labels]
    if pattern := target.layout.split_pattern:
        return all(any(folder.glob(pattern.format(split="val").replace("[^/]+", "*"))) for folder in folders)
    beside_training = ({path.name for path in (folder / target.part.parent).glob("*/")} for folder in folders)
    return bool(target.part.parts) and "val" in map(kind_of, set.intersection(*beside_training))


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
        val = settings.val or (settings.target if target and _has_validation_labels(target) else None)
        self.val = None if val is None else LabelledSplit(val, "val")
        _describe(source, self.target, self.val)

        labelled = filter(None, (source, self.val))
        self.coding = with_ignored(find_coding(source, settings.classes), settings.ignore_label, *labelled)
        self.class_file_checksum = " ".join(map(checksum, filter(None, (nearby_class_file(source), settings.classes))))
        meanings = self.coding.class_names, self.coding.as_pairs()
        self.identity = digest([source.names, self.target and self.target.names, meanings, mask_checksums(source)])
        self.source_coding = source.coding(self.coding)
        counts = pixel_counts(source, self.source_coding)
        # Rare-class sampling never draws these pairs, so training would not meet them.
        DamageLog(settings.train.max_damaged_share).report(damage(source, self.source_coding, counts), len(source))
        self.unseen_classes = unseen_classes(source, self.source_coding, counts)
        if self.val is not None:
            self.val_coding = scored_coding(self.val, self.coding, self.class_file_checksum)
            require_scorable(self.val, self.val.coding(self.val_coding))
            scored = self.val.images
            require_readable(lambda index: read_pixels(scored[index]), len(scored), map(file_stamp, scored))

        source_size = settings.source_size or source.layout.training_size(settings.hrda)
        seen = target or self.val or source
        usual_size = (seen.layout is not source.layout and seen.layout.training_size(settings.hrda)) or source_size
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

        rare, seed = settings.rare_classes, settings.train.seed
        is_own = not source.layout.ids
        sampler = RareClassSampler(counts, rare.temperature, settings.crop_size, bounded=is_own)
        self.rare_classes = sampler if rare.enabled else None
        self.class_weights = class_weights(counts, settings.class_balance) * (sparsity_weight(counts) if is_own else 1)
        self.source_order = SampleOrder([len(source)], seed)
        self.target_order = SampleOrder([len(self.target or ())], seed, Stream.TARGET_ORDER)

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
            cause.among = len(self.target)
            raise
        return {"source": source, "labels": labels, "target": target, "real": real, "trusted": trusted}
