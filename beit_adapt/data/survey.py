"""What a set of images holds, found by reading every one. A fault is noted, and the reading goes on."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from PIL import Image

from beit_adapt.console import percent
from beit_adapt.data.image_sets import NO_LABEL, ImageSet
from beit_adapt.data.loader import read_all
from beit_adapt.data.order import evenly_spaced
from beit_adapt.errors import UserError, some
from beit_adapt.reports.page import Cell, Row, Table

Found = TypeVar("Found")

SHOWN_SIZES, PICTURED_IMAGES = 8, 6
THUMBNAIL = 320, 320


@dataclass
class Survey:
    layout: str
    images: int
    sizes: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    pictures: list[list[Image.Image]] = field(default_factory=list)
    legend: list[str] = field(default_factory=list)

    def each(self, read: Callable[[int], Found], title: str) -> Iterator[tuple[int, Found]]:
        """The indices that `read` manages, with what it returns."""

        def attempt(index: int) -> Found | UserError:
            try:
                return read(index)
            except UserError as problem:
                return problem

        for index, found in enumerate(read_all(attempt, self.images, title)):
            if isinstance(found, UserError):
                self.problems.append(str(found))
            else:
                yield index, found

    def read_images(self, image: Callable[[int], Image.Image], name: Callable[[int], object]) -> list[int]:
        """Counts their sizes and finds copies. Returns the indices of those that can be read."""

        def read(index: int) -> tuple[str, bytes]:
            pixels = image(index)
            return f"{pixels.width}x{pixels.height}", hashlib.sha1(pixels.tobytes(), usedforsecurity=False).digest()

        readable: list[int] = []
        firsts: dict[tuple[str, bytes], int] = {}
        for index, (size, content) in self.each(read, "Reading images"):
            readable.append(index)
            self.sizes[size] += 1
            if (first := firsts.setdefault((size, content), index)) != index:
                self.problems.append(f"{name(index)} is the same picture as {name(first)}.")
        self.tables.append(self._size_table())
        return readable

    def _size_table(self) -> Table:
        sides = sorted(min(map(int, size.split("x"))) for size in self.sizes) or [0]
        common, total = self.sizes.most_common(SHOWN_SIZES), self.sizes.total()
        if others := len(self.sizes) - len(common):
            common.append((f"{others:,} others", total - sum(count for _, count in common)))
        rows: list[Row] = [[size, f"{count:,}", share(count, total)] for size, count in common]
        return Table(
            f"Sizes, with shorter sides from {sides[0]} to {sides[-1]}", ["width x height", "images", "%"], rows
        )


def share(count: int, total: int) -> Cell:
    return Cell(percent(100 * count / max(1, total)), bar=count / max(1, total))


def thumbnail(image: Image.Image) -> Image.Image:
    image.thumbnail(THUMBNAIL)
    return image


def survey_pictures(survey: Survey, image: Callable[[int], Image.Image], readable: list[int]) -> None:
    if pictured := evenly_spaced(readable, PICTURED_IMAGES):
        survey.captions, survey.pictures = [""] * len(pictured), [[thumbnail(image(index)) for index in pictured]]


def _count_classes(survey: Survey, images: ImageSet) -> None:
    counts = Counter(map(images.label_or_none, range(len(images))))
    rows: list[Row] = [
        [name, f"{counts[n]:,}", share(counts[n], len(images))] for n, name in enumerate(images.class_names)
    ]
    survey.tables.append(Table(f"{len(rows):,} classes", ["class", "images", "%"], rows))
    if counts[NO_LABEL]:
        survey.problems.append(f"{counts[NO_LABEL]:,} images have no class, so the set cannot be fine-tuned on.")
    if empty := [name for n, name in enumerate(images.class_names) if not counts[n]] + images.empty_folders():
        survey.problems.append(f"These classes have no image: {some(empty)}.")


def survey_images(images: ImageSet) -> Survey:
    survey = Survey(f"{images.layout}, {'with' if images.class_names else 'without'} classes", len(images))
    readable = survey.read_images(images.image, images.name)
    if images.class_names:
        _count_classes(survey, images)
    survey_pictures(survey, images.image, readable)
    return survey
