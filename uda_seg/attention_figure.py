"""`beit-adapt attention`: the paper's Figure 1."""

from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.data.images import read_image, to_tensor
from beit_adapt.errors import UserError, require_finite
from beit_adapt.files import aliases
from beit_adapt.hardware import inferring
from beit_adapt.models.backbone import Projection, SelfAttention
from beit_adapt.models.loading import load_kind
from beit_adapt.models.networks import Segmenter
from beit_adapt.pictures import save_sheet
from beit_adapt.reports.record import short_names
from beit_adapt.segmenting import MAX_WHOLE_PIXELS, at_model_scale
from beit_adapt.signing import signed
from beit_adapt.training.run_folder import run_of
from uda_seg.settings import AttentionFigureSettings

Pixel = tuple[int, int]


class _Watching(SelfAttention):
    """Keeps one query's row from each block. Whole projections would hold a BEiT's position bias for every block."""

    def __init__(self, pixel: Pixel, extent: tuple[int, int]) -> None:
        self.pixel, self.extent = pixel, extent
        self.maps: list[Tensor] = []

    def attend(self, projection: Projection) -> Tensor:
        patches, (x, y), (width, height) = projection.patches_only(), self.pixel, self.extent
        rows, columns = patches.query_grid
        token = [y * rows // height * columns + x * columns // width]
        bias = None if patches.bias is None else patches.bias[:, :, token]
        logits = patches._replace(q=patches.q[:, :, token], bias=bias).logits()
        self.maps.append(logits.softmax(-1, dtype=torch.float32).mean(1).view(patches.key_grid).cpu())
        return super().attend(projection)


def query_attention(model: Segmenter, image: Image.Image, pixel: Pixel, block: int) -> Tensor:
    """The attention of the token at `pixel` over the key grid, averaged over heads."""
    scaled = at_model_scale(to_tensor(image), model).to(model.device)
    if scaled[0].numel() > MAX_WHOLE_PIXELS:
        raise UserError(
            f"The figure takes images of up to {MAX_WHOLE_PIXELS:,} pixels at the model's scale. Crop them."
        )
    rule = _Watching(pixel, image.size)
    model.encode(model.context(scaled[None]), rule)
    if not -len(rule.maps) <= block < len(rule.maps):
        raise UserError(f"--block: {block} is outside this model's {len(rule.maps)} blocks.")
    require_finite(rule.maps[block].isfinite().all())
    return rule.maps[block]


def _marked(image: Image.Image, pixel: Pixel, attention: Tensor | None = None) -> Image.Image:
    if attention is None:
        picture = image.copy()
    else:
        heat = Image.fromarray((attention / attention.max()).numpy()).resize(image.size, Image.Resampling.BILINEAR)
        picture = Image.blend(image, Image.fromarray(colormaps["turbo"](np.asarray(heat), bytes=True)[..., :3]), 0.55)
    ImageDraw.Draw(picture).circle(pixel, max(2, min(image.size) // 40), fill="white", outline="red", width=2)
    return picture


def _open(path: Path, pixel: Pixel | None, flag: str) -> tuple[Image.Image, Pixel]:
    image = read_image(path)
    x, y = pixel or (image.width // 2, image.height // 2)
    if x >= image.width or y >= image.height:
        raise UserError(f"{flag}: [{x}, {y}] lies outside {path}, which is {image.width}x{image.height}.")
    return image, (x, y)


def _draw(figure: Path, settings: AttentionFigureSettings) -> None:
    queries = [
        _open(settings.source, settings.source_pixel, "--source_pixel"),
        _open(settings.target, settings.target_pixel, "--target_pixel"),
    ]
    rows = [[_marked(*query)] for query in queries]
    for name in settings.models:
        model = load_kind(name, Segmenter)
        with inferring(model, "fp32"):
            for row, query in zip(rows, queries, strict=True):
                row.append(_marked(*query, query_attention(model, *query, settings.block)))
    captions = short_names([run_of(Path(name)) for name in settings.models])
    save_sheet(figure, ["source above, target below", *captions], rows)


def run(settings: AttentionFigureSettings) -> None:
    if (figure := settings.out / "attention.png") in (*aliases(settings.source), *aliases(settings.target)):
        raise UserError(f"--out: the figure would replace {figure}. Choose another folder.")
    with signed(figure):
        _draw(figure, settings)
    say(f"Wrote {figure}.")
