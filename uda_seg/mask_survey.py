"""What a segmentation set's masks hold, whether or not a class file explains it."""

from collections import Counter
from contextlib import suppress

import numpy as np
from PIL import Image

from beit_adapt.data.images import read_image, upright_size
from beit_adapt.data.loader import read_all
from beit_adapt.data.order import evenly_spaced
from beit_adapt.data.survey import Survey, share, thumbnail
from beit_adapt.errors import DamagedImage, UserError, some
from beit_adapt.pictures import colour_of, coloured, overlay
from beit_adapt.reports.page import Cell, Row, Table
from uda_seg.label_statistics import is_turned_alone, require_same_shape, turned_notice
from uda_seg.layouts import LabelledSplit
from uda_seg.masks import EXPLAIN, IGNORE, UNEXPLAINED, Coding, describe_value, read_values, translate

SHOWN_VALUES, PICTURED_MASKS = 64, 4
MAX_VALUES = 1024


class MaskSurvey:
    def __init__(self, survey: Survey, data: LabelledSplit, coding: Coding) -> None:
        self.survey, self.data, self.coding = survey, data, coding
        self.pixels: Counter[int] = Counter()  # by value
        self.masks: Counter[int] = Counter()
        self.masks_with_class: Counter[int] = Counter()
        self.readable: set[int] = set()
        for index, counts in survey.each(self._count, "Reading masks"):
            self.readable.add(index)
            self.pixels.update(counts)
            self.masks.update(counts.keys())
            self.masks_with_class.update(set(map(coding.meaning, counts)))
        turned = read_all(lambda index: is_turned_alone(data.images[index], data.labels[index]), len(data), "Checking")
        self.turned = [index for index, is_turned in enumerate(turned) if is_turned]
        self.unexplained = [value for value in sorted(self.pixels) if coding.meaning(value) == UNEXPLAINED]

    def _count(self, index: int) -> dict[int, int]:
        image, label = self.data.images[index], self.data.labels[index]
        if not label.exists():
            raise UserError(f"{image} has no mask: {label} is missing.")
        values = read_values(label, self.coding)
        with suppress(DamagedImage):  # the images' own pass has noted it
            require_same_shape(upright_size(image), values, label)
        present, counts = np.unique(values, return_counts=True)
        if len(present) > MAX_VALUES:
            raise UserError(f"{label} holds {len(present):,} values, so it is a picture or was smoothed, not a mask.")
        return dict(zip(present.tolist(), counts.tolist(), strict=True))

    def _name(self, value: int) -> str:
        meaning = self.coding.meaning(value)
        return {IGNORE: "(ignored)", UNEXPLAINED: "(unexplained)"}.get(meaning) or self.coding.class_names[meaning]

    def tables(self) -> list[Table]:
        total, by_class = self.pixels.total(), Counter[int]()
        for value, count in self.pixels.items():
            by_class[self.coding.meaning(value)] += count
        values: list[Row] = [
            [describe_value(value), self._name(value), f"{self.masks[value]:,}", share(count, total)]
            for value, count in sorted(self.pixels.most_common(SHOWN_VALUES))
        ]
        classes: list[Row] = [
            [Cell(name, swatch=colour_of(index)), f"{self.masks_with_class[index]:,}", share(by_class[index], total)]
            for index, name in enumerate(self.coding.class_names)
        ]
        caption = f"{len(self.pixels):,} label values" + (", the commonest" if len(values) < len(self.pixels) else "")
        return [
            Table(caption, ["value", "class", "masks", "% of pixels"], values),
            Table(f"{len(classes)} classes", ["class", "masks", "% of pixels"], classes),
        ]

    def problems(self) -> list[str]:
        data, names, found = self.data, self.coding.class_names, []
        if self.unexplained and names:
            found.append(f"No class is known for {some(list(map(describe_value, self.unexplained)))}. {EXPLAIN}")
        if unseen := [name for index, name in enumerate(names) if not self.masks_with_class[index]]:
            found.append(f"No mask holds {some(unseen)}.")
        if self.turned:
            found.append(turned_notice([data.images[index] for index in self.turned]) + " The picture ends with one.")
        if self.readable:
            folder, paired = data.root / data.layout.labels, set(data.labels)
            masks = data.names_in(folder, data.layout.label_ending)
            if spare := [name for name in masks if folder / name not in paired]:
                found.append(f"{len(spare):,} files in {folder} belong to no image: {some(spare, 3)}.")
        return found

    def draw(self, readable_images: list[int]) -> None:
        """Unexplained values get the colours after the classes'."""
        names = self.coding.class_names
        spare = dict(zip(self.unexplained[:SHOWN_VALUES], range(len(names), IGNORE), strict=False))

        def colour_number(value: int) -> int:
            meaning = self.coding.meaning(value)
            return spare.get(value, IGNORE) if meaning == UNEXPLAINED else meaning

        whole = self.readable.intersection(readable_images)
        turned = [index for index in self.turned if index in whole][:1]
        for index in [*evenly_spaced(sorted(whole.difference(turned)), PICTURED_MASKS), *turned]:
            image = thumbnail(read_image(self.data.images[index]))
            numbers = translate(read_values(self.data.labels[index], self.coding), colour_number).astype(np.uint8)
            mask = np.asarray(Image.fromarray(numbers).resize(image.size, Image.Resampling.NEAREST))
            self.survey.pictures.append([image, overlay(image, mask), coloured(mask)])
        self.survey.captions = ["image", "overlay", "mask"]
        self.survey.legend = [*names, *(f"value {describe_value(value)}" for value in spare)]
