"""`beit-adapt tokenizer`: the first term of the paper's Eq. 1, a Gumbel-softmax discrete VAE."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from dall_e import map_pixels
from torch import Tensor, nn

from beit_adapt import ranks
from beit_adapt.console import say
from beit_adapt.data.loader import Batch
from beit_adapt.models.networks import as_float
from beit_adapt.pictures import as_picture, save_sheet
from beit_adapt.training.start import train
from beit_adapt.training.task import Pass, Results
from pretrain.settings import TOKEN_PIXELS, TokenizerSettings
from pretrain.tokenizer import Tokenizer, TokenizerConfig
from pretrain.unlabelled_task import UnlabelledTask
from pretrain.views import cut, draw_box, tokenizer_view

# The shares of the run over which the KL weight rises and the temperature falls.
KL_RAMP, COOLING = 0.05, 0.5
VALUES_PER_TOKEN = 3 * TOKEN_PIXELS**2
TYPICAL_PIXEL, LOGIT_GAIN = 0.45, 25.0
MIN_TOKENS_IN_USE = 2
MIN_LOG_SCALE = -5.0  # about one step of an 8-bit pixel


def _ramp(progress: float) -> float:
    return (1 - math.cos(math.pi * min(1, progress))) / 2


@torch.no_grad()
def _open_the_channel(tokenizer: Tokenizer) -> None:
    """With the package's initial weights, Gumbel noise drowns the image, and a short run learns one token."""
    first, *_, last = (module for module in tokenizer.encoder.modules() if isinstance(module, nn.Conv2d))
    assert first.bias is not None and tokenizer.decoder is not None
    first.bias.copy_(-TYPICAL_PIXEL * first.weight.sum((1, 2, 3)))  # so that brightness does not pick every token
    last.weight.mul_(LOGIT_GAIN)
    nn.init.normal_(next(tokenizer.decoder.parameters()))  # its input is one-hot


class TokenizerTask(UnlabelledTask):
    def __init__(self, settings: TokenizerSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.settings, self.side = settings, settings.size // TOKEN_PIXELS
        self.model = Tokenizer(TokenizerConfig(settings.width, settings.blocks_per_group, settings.vocab_size))
        _open_the_channel(self.model)

    def views(self, image: Tensor) -> dict[str, Any]:
        crop = cut(image, *draw_box(image, self.settings.min_crop_scale))
        return {"image": tokenizer_view(crop, self.settings.size)}

    def passes(self, batch: Batch, step: int) -> Iterator[Pass]:
        settings, progress = self.settings, step / self.steps
        images = as_float(batch["image"])
        log_posterior = self.model.logits(images).log_softmax(-1)
        temperature = 1 + (settings.final_temperature - 1) * _ramp(progress / COOLING)
        location, log_scale = self.model.decode(F.gumbel_softmax(log_posterior, tau=temperature), self.side)

        # Negative log-likelihood under a logit-Laplace distribution, without its constant terms.
        log_scale = log_scale.clamp(min=MIN_LOG_SCALE)
        reconstruction = ((map_pixels(images).logit() - location).abs() * (-log_scale).exp() + log_scale).mean()
        kl = (log_posterior.exp() * log_posterior).sum(-1).mean() + math.log(settings.vocab_size)
        usage = log_posterior.flatten(0, 1).logsumexp(0).log_softmax(0)
        imbalance = (usage.exp() * usage).sum() + math.log(settings.vocab_size)
        kl_weight = settings.kl_weight * _ramp(progress / KL_RAMP) / VALUES_PER_TOKEN
        loss = reconstruction + kl_weight * kl + settings.usage_weight * imbalance
        yield Pass(loss, {"reconstruction": reconstruction, "kl": kl, "imbalance": imbalance})

    def review(self, terms: dict[str, Any]) -> dict[str, Any]:
        perplexity = self.settings.vocab_size / math.exp(terms["imbalance"] or 0)
        self.warn_of_few_tokens(perplexity < MIN_TOKENS_IN_USE)
        return terms

    def evaluate(self) -> Results:
        error = torch.zeros((), dtype=torch.float64, device=self.device)
        uses = torch.zeros(self.settings.vocab_size, dtype=torch.int64, device=self.device)
        for batch in self.fixed_batches():
            images = as_float(batch["image"])
            tokens = self.model(images)
            error += (self.model.paint(tokens, self.side) - images).square().mean((1, 2, 3)).sum()
            uses += tokens.flatten().bincount(minlength=len(uses))
        psnr = -10 * float((ranks.total(error) / self.scored).log10())
        return {"split": self.split, "psnr": psnr, "tokens_used": int(ranks.total(uses).count_nonzero())}

    def trial_outputs(self) -> Tensor:
        return self.model.logits(torch.rand(1, 3, self.settings.size, self.settings.size, device=self.device))

    def show(self, results: Results) -> None:
        say(f"{results['tokens_used']} of {self.settings.vocab_size} tokens are in use on {self.split}.")

    def draw(self, folder: Path, step: int) -> None:
        images = as_float(self.pictured_batch()["image"])
        pairs = zip(images, self.model.paint(self.model(images), self.side), strict=True)
        rows = [list(map(as_picture, pair)) for pair in pairs]
        save_sheet(folder / "reconstructions.png", ["image", "from its tokens"], rows)


def run(settings: TokenizerSettings) -> None:
    train(settings, TokenizerTask)
