"""Reading a label file as class numbers. A value that nothing explains is refused, never guessed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from beit_adapt.data.images import UPRIGHT, is_cut_to_top_byte, opened, orientation
from beit_adapt.errors import DamagedImage, UserError, some

IGNORE = 255
COLOUR = 1 << 24  # marks a value as a packed RGB colour
UNEXPLAINED = -1
MIN_JPEG_GAP, JPEG_BLOCK, JPEG_NOISE = 48, 8, 8
EXPLAIN = "Say what they mean in the class file ('road: 7', 'road: 128,64,128'), or pass --ignore_label."


def colour_value(red: int, green: int, blue: int) -> int:
    return COLOUR | red << 16 | green << 8 | blue


def _channels(value: int) -> tuple[int, int, int]:
    return (value >> 16 & 255, value >> 8 & 255, value & 255) if value & COLOUR else (value, value, value)


def describe_value(value: int) -> str:
    return "({},{},{})".format(*_channels(value)) if value & COLOUR else str(value)


@dataclass(frozen=True)
class Coding:
    """What the values in a set's masks mean."""

    class_names: tuple[str, ...]
    classes: dict[int, int]
    """Mask value to class number, or to IGNORE."""
    declared: frozenset[int] = frozenset()
    """The values that a class file spelt out."""
    ignores_other_ids: bool = False
    in_red_channel: bool = False

    @staticmethod
    def plain(class_names: tuple[str, ...]) -> "Coding":
        return Coding(class_names, {index: index for index in (*range(len(class_names)), IGNORE)})

    @staticmethod
    def from_pairs(class_names: tuple[str, ...], pairs: tuple[tuple[int, int], ...]) -> "Coding":
        """The reverse of `as_pairs`."""
        if all(index == IGNORE for _, index in pairs):
            return Coding.plain(class_names).ignoring(*dict(pairs))
        return Coding(class_names, {IGNORE: IGNORE} | dict(pairs), declared=frozenset(dict(pairs)))

    def as_pairs(self) -> tuple[tuple[int, int], ...]:
        """What sets this apart from plain class numbers, for a model folder."""
        special = self.declared or {value for value, index in self.classes.items() if value != index}
        return tuple((value, self.classes[value]) for value in sorted(special))

    def in_order(self, class_names: tuple[str, ...]) -> "Coding":
        """The same classes, numbered as in `class_names`."""
        numbers = {index: class_names.index(name) for index, name in enumerate(self.class_names)}
        classes = {value: numbers.get(index, IGNORE) for value, index in self.classes.items()}
        return replace(self, class_names=class_names, classes=classes)

    def ignoring(self, *values: int | None) -> "Coding":
        ignored = {value: IGNORE for value in values if value is not None}
        for value in ignored:
            if (index := self.classes.get(value, IGNORE)) != IGNORE and not self.declared:
                raise UserError(
                    f"The ignored value {value} is also the number of the class '{self.class_names[index]}'. Give each "
                    f"class its value in the class file, as in '{self.class_names[-1]}: {len(self.class_names)}'."
                )
        declared = self.declared | ignored.keys() if self.declared else self.declared
        return replace(self, classes=self.classes | ignored, declared=declared)

    def meaning(self, value: int) -> int:
        """A class number, IGNORE or UNEXPLAINED. A number and the colour of that grey can stand for each other."""
        red, green, blue = _channels(value)
        if value not in self.declared and red == green == blue <= 255:
            twin = red if value & COLOUR else colour_value(red, red, red)
            value = twin if twin in self.declared else value
        return self.classes.get(value, IGNORE if self.ignores_other_ids and not value & COLOUR else UNEXPLAINED)

    @property
    def has_colours(self) -> bool:
        return any(value & COLOUR for value in self.classes)


def _holds_stranger(pixels: np.ndarray, far: np.ndarray) -> bool:
    """Blurred edges lie far from every value too, but they are few, and never fill one of JPEG's blocks evenly."""
    rows, columns = (side - side % JPEG_BLOCK for side in far.shape)
    blocks = rows // JPEG_BLOCK, JPEG_BLOCK, columns // JPEG_BLOCK, JPEG_BLOCK
    all_far = far[:rows, :columns].reshape(blocks).all((1, 3))
    suspects = pixels[:rows, :columns].reshape(*blocks, 3).swapaxes(1, 2)[all_far]
    return bool(far.mean() > 0.5 or (np.ptp(suspects, axis=(1, 2)) < JPEG_NOISE).all(1).any())


def _snap(pixels: np.ndarray, coding: Coding, path: Path) -> np.ndarray:
    """JPEG blurs values. The nearest declared one is safe only where they lie far apart."""
    values = sorted(coding.declared)
    if values and values[-1] <= IGNORE - MIN_JPEG_GAP:
        values.append(IGNORE)
    colours = np.array([_channels(value) for value in values], dtype=np.int32).reshape(-1, 3)
    gaps = np.abs(colours[:, None] - colours).max(2)[np.triu_indices(len(values), 1)]
    if not values or gaps.min() < MIN_JPEG_GAP:
        raise UserError(
            f"{path} is a JPEG, which blurs a mask's values; it holds {some(np.unique(pixels).tolist())}. Save "
            f"masks as PNG, or give each class a value or colour in the class file, at least {MIN_JPEG_GAP} apart."
        )
    nearest, least = np.zeros(pixels.shape[:2], np.int32), np.full(pixels.shape[:2], np.inf)
    for value, colour in zip(values, colours, strict=True):
        distance = np.square(pixels - colour).sum(2)
        nearest[distance < least] = value
        least = np.minimum(least, distance)
    if _holds_stranger(pixels, far := least > MIN_JPEG_GAP**2 / 4):
        colours, counts = np.unique(pixels[far], axis=0, return_counts=True)
        stranger = describe_value(colour_value(*colours[counts.argmax()].tolist()))
        raise UserError(f"{path} has areas far from the class file's values, such as {stranger}. {EXPLAIN}")
    return nearest


def _deep_colours(path: Path) -> np.ndarray:
    """(height, width, 3), with red last."""
    import cv2  # Pillow reads 16-bit colour wrongly, without an error

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim != 3:
        raise DamagedImage(f"{path} cannot be read as a three-channel label.")
    return pixels[:, :, :3]


def _deep_numbers(image: Image.Image, path: Path) -> np.ndarray | None:
    """None where 8 bits were stretched to 16, so that the top byte has them."""
    pixels = _deep_colours(path)
    if not (pixels % 257).any() or not (pixels % 256).any():
        return None
    if (pixels != pixels[:, :, :1]).any() or orientation(image) != UPRIGHT:
        raise UserError(f"{path} has colours of 16 bits. Save it with 8, or as one grey channel.")
    return pixels[:, :, 0]


def _values(image: Image.Image, coding: Coding, path: Path) -> np.ndarray:
    if coding.in_red_channel:
        return _deep_colours(path)[:, :, 2]
    if is_cut_to_top_byte(image) and (numbers := _deep_numbers(image, path)) is not None:
        return numbers
    ImageOps.exif_transpose(image, in_place=True)
    if image.format in ("JPEG", "MPO"):
        return _snap(np.asarray(image.convert("RGB")), coding, path)
    if image.mode in ("1", "LA"):
        bilevel_means_one = image.mode == "1" and IGNORE not in coding.declared and not coding.has_colours
        image = (
            Image.fromarray(np.asarray(image).astype(bool) * np.uint8(1)) if bilevel_means_one else image.convert("L")
        )
    if len(image.getbands()) == 1 and not (image.mode == "P" and coding.has_colours):
        return np.asarray(image).astype(np.int32, copy=False) if image.mode in ("I", "F") else np.asarray(image)
    pixels = np.frombuffer(image.convert("RGB").tobytes("raw", "BGRX"), np.uint8).reshape(image.height, -1, 4)
    blue, green, red, _ = pixels.transpose(2, 0, 1)
    is_grey = not coding.has_colours and np.array_equal(red, green) and np.array_equal(green, blue)
    return red if is_grey else pixels.view("<i4")[:, :, 0] | COLOUR  # as `colour_value` packs them


def _require_no_class_in_alpha(values: np.ndarray, alpha: np.ndarray, path: Path) -> None:
    """Alpha is not read. Values between its extremes are let pass, since a brush leaves them along its edges."""
    least, most = alpha.min(), alpha.max()
    if least < most and len(both := np.intersect1d(values[alpha == least], values[alpha == most])):
        raise UserError(
            f"{path} has pixels of the value {describe_value(int(both[0]))} that differ only in transparency, which "
            "is not read. Save the mask without it, with a value or colour for each class."
        )


def read_values(path: Path, coding: Coding) -> np.ndarray:
    """(height, width) values as the file holds them, with colours packed."""
    with opened(path) as image:
        values = _values(image, coding, path)
        if "A" in image.getbands() and not coding.in_red_channel:
            _require_no_class_in_alpha(values, np.asarray(image.getchannel("A")), path)
        return values


def translate(values: np.ndarray, meaning: Callable[[int], int]) -> np.ndarray:
    """Calls `meaning` once for each value, not for each pixel."""
    if values.dtype.itemsize <= 2:
        present, positions = np.arange(int(values.max()) + 1), values
    else:
        present = np.unique(values)
        positions = present.searchsorted(values)
    return np.array([meaning(value) for value in present.tolist()], dtype=np.int16).take(positions)


def class_numbers(values: np.ndarray, coding: Coding, path: Path) -> np.ndarray:
    """uint8, with IGNORE where there is no class."""
    mask = translate(values, coding.meaning)
    if mask.min() == UNEXPLAINED:
        found, strange = (list(map(describe_value, np.unique(part).tolist())) for part in (values, values[mask < 0]))
        raise UserError(
            f"{path} holds the values {some(found, 20)}, and no class is known for {some(strange)}. {EXPLAIN}"
        )
    return mask.astype(np.uint8)


def read_mask(path: Path, coding: Coding) -> np.ndarray:
    """(height, width) class numbers."""
    return class_numbers(read_values(path, coding), coding, path)
