"""Finding the images and masks of a segmentation set, as it was downloaded or as users lay out their own."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from beit_adapt.console import say
from beit_adapt.data.class_sets import CITYSCAPES_CLASSES
from beit_adapt.data.images import find_images, opened, stem_of
from beit_adapt.data.mask_names import images_below, without_masks
from beit_adapt.data.splits import kind_of, split_folder
from beit_adapt.data.spot_check import spot_check
from beit_adapt.errors import UserError, some
from beit_adapt.files import aliases
from beit_adapt.models.architectures import Size
from uda_seg.masks import IGNORE, Coding

# Each benchmark's id for the 19 classes, in their order.
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
SYNTHIA_IDS = (3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11)
TRAIN_IDS = tuple(range(19))
ROAD_COLOUR = [128, 64, 128]


@dataclass(frozen=True)
class Layout:
    name: str
    images: str
    labels: str
    ids: tuple[int, ...] = ()
    size: Size | None = None
    """Height and width for training."""
    split_pattern: str = ""
    """Matches the images of a `{split}`. Empty where there are no splits."""
    image_ending: str = ""
    label_ending: str = ""

    def training_size(self, hrda: bool) -> Size | None:
        return (2 * self.size[0], 2 * self.size[1]) if hrda and self.size else self.size


CITYSCAPES = Layout(
    "Cityscapes",
    "leftImg8bit",
    "gtFine",
    CITYSCAPES_IDS,
    (512, 1024),
    "{split}/",
    "_leftImg8bit.png",
    "_gtFine_labelIds.png",
)
# The pattern leaves out the clear-weather twins in `<split>_ref`.
ACDC = Layout(
    "ACDC", "rgb_anon", "gt", TRAIN_IDS, (540, 960), "[^/]+/{split}/", "_rgb_anon.png", "_gt_labelTrainIds.png"
)
SYNTHIA = Layout("SYNTHIA", "RGB", "GT/LABELS", SYNTHIA_IDS, (760, 1280))
GTA5 = Layout("GTA5", "images", "labels", CITYSCAPES_IDS, (720, 1280))
OWN = Layout("own data", "images", "labels")
OWN_RGB = replace(OWN, images=SYNTHIA.images)  # as beside a camera's depth maps
IMAGES_ONLY = Layout("images", ".", "labels")


def _is_gta(labels: Path) -> bool:
    """GTA5 has the folders of own data. Its labels have five-digit names and Cityscapes' colours as their palette."""
    if (first := next(labels.glob("[0-9]" * 5 + ".png"), None)) is None:
        return False
    with opened(first) as label:
        road = 3 * CITYSCAPES_IDS[0]
        return label.mode == "P" and (label.getpalette() or [])[road : road + 3] == ROAD_COLOUR


def detect_layout(root: Path) -> Layout:
    if not root.is_dir():
        raise UserError(f"{root} is a file. Give the folder of a data set.")
    for place in aliases(root):
        if place.name in (CITYSCAPES.images, ACDC.images):  # read as plain images, it would mix all splits
            raise UserError(f"{place} is one part of a data set. Give the folder that holds it, {place.parent}.")
    layouts = [CITYSCAPES, ACDC, SYNTHIA, OWN, OWN_RGB]
    if not (root / SYNTHIA.labels).is_dir():  # anyone may call a folder RGB
        layouts.remove(SYNTHIA)
    return next((layout for layout in layouts if (root / layout.images).is_dir()), IMAGES_ONLY)


def _mention_other_images(root: Path, layout: Layout) -> None:
    """Without labels/, a folder named images/ may be the whole set or just one camera's."""
    found = images_below(root)
    if others := [name for name in found if not name.startswith(f"{layout.images}/")]:
        cause = f"{root} has {len(others):,} images outside {layout.images}/, such as {some(others, 2)}"
        if 2 * len(others) >= len(found):
            raise UserError(f"{cause}. Give {root / layout.images} for those in it alone, or rename it to take all.")
        say(f"{cause}. They are passed over.")


class ImageSplit:
    """The images of one split. Labels are not looked at."""

    def __init__(self, root: Path, split: str) -> None:
        self.root, self.split, self.layout = root, split, detect_layout(root)
        folder = root / self.layout.images
        self.part = Path() if self.layout.split_pattern else split_folder(folder, split).relative_to(folder)
        if not (self.layout.split_pattern or self.part.parts or kind_of(split) in ("train", "val")):
            raise UserError(f"--split: {root} has no '{split}' split. Leave it out to take the whole set.")
        self.names = self.names_in(folder, self.layout.image_ending)
        if self.layout is IMAGES_ONLY:
            self.names = without_masks(self.names)
        if not self.names:
            raise UserError(f"{root} is laid out like {self.layout.name}, but has no images for a '{split}' split.")
        if self.layout in (OWN, OWN_RGB) and not (root / self.layout.labels).is_dir():
            _mention_other_images(root, self.layout)
        spot_check(folder, self.names)
        self.images = [root / self.layout.images / name for name in self.names]

    def names_in(self, folder: Path, ending: str) -> list[str]:
        pattern = self.layout.split_pattern.format(split=re.escape(self.split))
        pattern += "".join(f"{re.escape(part)}/" for part in self.part.parts)
        return [name for name in find_images(folder) if re.match(pattern, name) and name.endswith(ending)]

    def places(self) -> set[Path]:
        folder = (self.root / self.layout.images).resolve()
        return {folder / name for name in self.names}

    def __len__(self) -> int:
        return len(self.names)

    @property
    def title(self) -> str:
        return f"{self.layout.name} {self.split}" if self.layout.split_pattern else str(self.root.resolve() / self.part)


class LabelledSplit(ImageSplit):
    def __init__(self, root: Path, split: str, complete: bool = True) -> None:
        folder = root / detect_layout(root).labels
        if not folder.is_dir() or detect_layout(root) is IMAGES_ONLY:
            raise UserError(f"{root} has no labels. It should hold images/ beside labels/, or be a known data set.")
        super().__init__(root, split)
        if self.layout is OWN and _is_gta(folder):
            self.layout = GTA5
        if ending := self.layout.image_ending:
            wanted = [name.removesuffix(ending) + self.layout.label_ending for name in self.names]
        else:
            if twins := [stem for stem, count in Counter(map(stem_of, self.names)).items() if count > 1]:
                raise UserError(f"{root}: several images would share the mask of {some(twins, 3)}. Rename them.")
            # Where a mask exists in two formats, the PNG is the exact one.
            found = sorted(find_images(folder), key=lambda name: name.endswith(".png"))
            masks = {stem_of(name): name for name in found}
            wanted = [masks.get(stem_of(name), f"{stem_of(name)}.png") for name in self.names]
        self.labels = [folder / name for name in wanted]
        if complete and (missing := [label for label in self.labels if not label.exists()]):
            raise UserError(
                f"{len(missing)} of {len(self)} images in {root} have no mask. Missing: {some(missing, 3)}."
            )

    def coding(self, own: Coding) -> Coding:
        """How to read this set's masks as `own`'s classes. A benchmark's classes are matched by name."""
        if not self.layout.ids or (self.layout is GTA5 and own.declared):
            return own
        if not set(own.class_names) & set(CITYSCAPES_CLASSES):
            raise UserError(f"{self.layout.name} has none of the classes {some(own.class_names)}.")
        indices = {name: index for index, name in enumerate(own.class_names)}
        classes = {
            value: indices.get(name, IGNORE) for value, name in zip(self.layout.ids, CITYSCAPES_CLASSES, strict=True)
        }
        coding = Coding(own.class_names, classes | {IGNORE: IGNORE}, in_red_channel=self.layout is SYNTHIA)
        return replace(coding, ignores_other_ids=self.layout is not ACDC)
