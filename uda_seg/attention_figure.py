"""`beit-adapt attention`: the paper's Figure 1."""

from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from beit_adapt.console import say
from beit_adapt.data.images import read_image, to_tensor
from beit_adapt.errors import UserError
from beit_adapt.hardware import inferring
from beit_adapt.models.loading import load_kind
from beit_adapt.models.networks import Segmenter
from beit_adapt.pictures import save_sheet
from beit_adapt.segmenting import MAX_WHOLE_PIXELS, at_model_scale
from uda_seg.settings import AttentionFigureSettings

Pixel = tuple[int, int]


def query_attention(model: Segmenter, image: Image.Image, pixel: Pixel, block: int) -> Tensor:
    """The attention of the token at `pixel` over the key grid, averaged over heads."""
    scaled = at_model_scale(to_tensor(image), model).to(model.device)
    if scaled[0].numel() > MAX_WHOLE_PIXELS:
        raise UserError(
            f"The figure takes images of up to {MAX_WHOLE_PIXELS:,} pixels at the model's scale. Crop them."
        )
    projections = model.encode(model.context(scaled[None]), keep_projections=True).projections
    if not -len(projections) <= block < len(projections):
        raise UserError(f"--block: {block} is outside this model's {len(projections)} blocks.")
    projection = projections[block].patches_only()
    rows, columns = projection.query_grid
    token = [pixel[1] * rows // image.height * columns + pixel[0] * columns // image.width]
    bias = None if projection.bias is None else projection.bias[:, :, token]
    logits = projection._replace(q=projection.q[:, :, token], bias=bias).logits()
    return logits.softmax(-1, dtype=torch.float32).mean(1).view(projection.key_grid).cpu()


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


def run(settings: AttentionFigureSettings) -> None:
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
    captions = [path.parent.name if path.name == "model" else path.name for path in map(Path, settings.models)]
    save_sheet(settings.out / "attention.png", ["source above, target below", *captions], rows)
    say(f"Wrote {settings.out / 'attention.png'}.")
