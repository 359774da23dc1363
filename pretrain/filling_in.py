"""The picture of what pretraining has learnt."""

from pathlib import Path

import torch
import torch.nn.functional as F

from beit_adapt.data.loader import Batch
from beit_adapt.models.networks import MaskedModel, as_float
from beit_adapt.pictures import as_picture, save_sheet
from pretrain.settings import TOKEN_PIXELS
from pretrain.tokenizer import Tokenizer


def save_filling_in(path: Path, model: MaskedModel, tokenizer: Tokenizer, batch: Batch) -> None:
    images, positions = as_float(batch["image"]), batch["positions"]
    side = batch["small_image"].shape[-1] // TOKEN_PIXELS
    masked = images.new_zeros(len(images), side * side).scatter_(1, positions, 1.0).view(-1, 1, side, side)
    columns = {"image": images, "masked": torch.where(F.interpolate(masked, images.shape[-2:]).bool(), 0.5, images)}
    if tokenizer.decoder is not None:
        tokenizer.decoder.to(images.device)
        tokens = tokenizer(as_float(batch["small_image"]))
        columns["from its tokens"] = tokenizer.paint(tokens, side)
        columns["filled in"] = tokenizer.paint(tokens.scatter(1, positions, model(images, positions).argmax(-1)), side)
    save_sheet(path, list(columns), [list(map(as_picture, row)) for row in zip(*columns.values(), strict=True)])
