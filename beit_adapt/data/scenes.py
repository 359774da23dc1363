"""The demo's drawn world: the same kinds of things by day and at dusk, which differ in light, colour and texture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

Domain = Literal["day", "dusk"]
Colour = tuple[int, int, int]


class Part(NamedTuple):
    shape: Literal["rectangle", "ellipse", "polygon"]
    points: tuple[float, ...]
    """x, y, x, y, ... in the unit square, with y = 1 on the ground."""
    colour: Colour


KNOWN = {
    "car": [
        Part("rectangle", (0, 0.55, 1, 0.88), (205, 45, 45)),
        Part("polygon", (0.15, 0.55, 0.3, 0.28, 0.7, 0.28, 0.85, 0.55), (205, 45, 45)),
        Part("ellipse", (0.1, 0.74, 0.36, 1), (30, 30, 30)),
        Part("ellipse", (0.64, 0.74, 0.9, 1), (30, 30, 30)),
    ],
    "house": [
        Part("rectangle", (0.1, 0.42, 0.9, 1), (235, 225, 200)),
        Part("polygon", (0, 0.44, 0.5, 0, 1, 0.44), (130, 70, 50)),
        Part("rectangle", (0.4, 0.66, 0.6, 1), (90, 60, 40)),
    ],
    "tent": [
        Part("polygon", (0, 1, 0.5, 0.15, 1, 1), (240, 185, 40)),
        Part("polygon", (0.38, 1, 0.5, 0.6, 0.62, 1), (70, 50, 30)),
    ],
    "tree": [
        Part("rectangle", (0.41, 0.55, 0.59, 1), (100, 65, 35)),
        Part("ellipse", (0.08, 0, 0.92, 0.72), (25, 105, 45)),
    ],
}
UNKNOWN = {
    "balloon": [
        Part("ellipse", (0.1, 0, 0.9, 0.75), (190, 60, 200)),
        Part("rectangle", (0.38, 0.75, 0.62, 1), (120, 85, 50)),
    ],
    "tower": [
        Part("polygon", (0.2, 1, 0.3, 0.2, 0.7, 0.2, 0.8, 1), (45, 60, 190)),
        Part("rectangle", (0.1, 0, 0.9, 0.25), (45, 60, 190)),
    ],
}
THINGS = KNOWN | UNKNOWN
CLASSES = ("sky", "ground", *KNOWN)

SIDE, OVERSAMPLING = 64, 2
# The top of the sky, the horizon, and the ground.
BACKDROPS = {
    "day": ((110, 165, 235), (200, 220, 245), (125, 165, 95)),
    "dusk": ((105, 120, 190), (235, 185, 165), (135, 145, 100)),
}
LIGHT = {"day": (1.0, 1.0, 1.0), "dusk": (0.76, 0.68, 0.7)}
SENSOR_NOISE = {"day": 2.0, "dusk": 5.0}


def _backdrop(domain: Domain, weather: float, horizon: int, side: int, rng: np.random.Generator) -> np.ndarray:
    top, low, ground = np.array(BACKDROPS[domain]) + rng.normal(0, 45 * weather, (3, 3))
    rows, columns = np.indices((side, side, 1))[:2]
    sky = top + (low - top) * rows / horizon
    # Level bands by day, and slanted furrows at dusk.
    texture = np.sin((rows + (domain == "dusk") * columns) * rng.uniform(0.25, 0.4) + rng.uniform(0, 6))
    return np.where(rows < horizon, sky, ground + 9 * texture)


def draw_scene(
    domain: Domain, things: Sequence[str], rng: np.random.Generator, weather: float = 0.2
) -> tuple[Image.Image, Image.Image]:
    """An image and its mask. A lone thing is drawn large. `weather` is how far light and colours vary."""
    side, alone = SIDE * OVERSAMPLING, len(things) == 1
    horizon = round(side * rng.uniform(0.45, 0.65))
    canvas = Image.fromarray(_backdrop(domain, weather, horizon, side, rng).clip(0, 255).astype(np.uint8))
    mask = Image.new("L", (side, side), CLASSES.index("sky"))
    mask.paste(CLASSES.index("ground"), (0, horizon, side, side))
    for name, foot in zip(things, np.sort(rng.uniform(0.72, 0.95, len(things))), strict=True):
        size, middle = rng.uniform((0.5, 0.35), (0.7, 0.65)) if alone else rng.uniform((0.3, 0.1), (0.5, 0.9))
        tint = rng.normal(0, 12, 3)
        for part in THINGS[name]:
            points = (
                (side * (np.reshape(part.points, (-1, 2)) * size + (middle - size / 2, foot - size))).ravel().tolist()
            )
            colour = tuple((part.colour + tint).clip(0, 255).astype(int).tolist())
            getattr(ImageDraw.Draw(canvas), part.shape)(points, fill=colour)
            getattr(ImageDraw.Draw(mask), part.shape)(points, fill=CLASSES.index(name) if name in KNOWN else 255)
    pixels = (
        np.asarray(canvas.reduce(OVERSAMPLING))
        * rng.normal(LIGHT[domain], 0.1 * weather)
        * (1 - weather * rng.uniform(0, 0.4))
    )
    pixels += rng.normal(0, SENSOR_NOISE[domain], pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask.resize((SIDE, SIDE), Image.Resampling.NEAREST)


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def draw_world(root: Path, seed: int, count: int = 400) -> None:
    """Every stage's data, about `count` images a set. Dusk labels exist only for images that nothing trains on."""
    rng = np.random.default_rng(seed)
    sets: list[tuple[str, Domain, int]] = [
        ("day", "day", count),
        ("dusk", "dusk", count),
        ("dusk_val", "dusk", count // 4),
    ]
    for folder, domain, scenes in sets:
        for index in range(scenes):
            image, mask = draw_scene(domain, rng.choice(list(KNOWN), rng.integers(2, 4)).tolist(), rng)
            _save(image, root / "scenes" / folder / "images" / f"{index:04d}.png")
            if folder != "dusk":
                _save(mask, root / "scenes" / folder / "labels" / f"{index:04d}.png")
            if folder != "dusk_val":
                _save(image, root / "unlabelled" / f"{folder}_{index:04d}.png")
    (root / "scenes" / "classes.txt").write_text("\n".join(CLASSES) + "\n")

    lines = []
    for label, name in enumerate(THINGS):
        for index in range(count // len(KNOWN) if name in KNOWN else 0):
            _save(draw_scene("day", [name], rng, weather=1)[0], root / "objects" / "day" / name / f"{index:04d}.png")
        for index in range(count // 8):
            _save(draw_scene("dusk", [name], rng)[0], root / "objects" / (path := f"dusk/{name}/{index:04d}.png"))
            lines.append(f"{path} {min(label, len(KNOWN))}\n")
    (root / "objects" / "dusk.txt").write_text("".join(lines))
