"""Opening a tokenizer: our own model folders, and OpenAI's pickles under an allow-list."""

from http.client import HTTPException
from pathlib import Path

import torch
from dall_e import Decoder, Encoder
from dall_e.decoder import DecoderBlock
from dall_e.encoder import EncoderBlock
from dall_e.utils import Conv2d
from filelock import FileLock
from torch import Tensor, nn

from beit_adapt.cache import cache_folder
from beit_adapt.checks import OPENAI_TOKENIZER
from beit_adapt.console import console, say
from beit_adapt.errors import UserError
from beit_adapt.files import beside
from beit_adapt.models.checkpoints import unpickle
from beit_adapt.models.folder import find_folder, load_strictly, read_folder
from beit_adapt.models.renaming import rename
from beit_adapt.publishing import published
from pretrain.tokenizer import Tokenizer, TokenizerConfig

OPENAI_URL = "https://cdn.openai.com/dall-e"
ALLOWED = (
    Encoder,
    EncoderBlock,
    Decoder,
    DecoderBlock,
    Conv2d,
    nn.Sequential,
    nn.ReLU,
    nn.MaxPool2d,
    nn.Identity,
    nn.Upsample,
)
PARTS = {"encoder": Encoder, "decoder": Decoder}


def _read_pickle(path: Path, part: str) -> dict[str, Tensor]:
    """Only the parameters are taken; the network is built anew."""
    module = unpickle(path, ALLOWED)
    if not isinstance(module, PARTS[part]):
        held = next((f"DALL-E's {name}" for name, kind in PARTS.items() if isinstance(module, kind)), "something else")
        raise UserError(f"{path} holds {held}, but DALL-E's {part} is needed here.")
    return rename(dict(module.named_parameters()), [(r"^blocks", part), (r"\.w$", ".weight"), (r"\.b$", ".bias")])


def _fetch(part: str) -> Path:
    path, url = cache_folder("dall-e") / f"{part}.pkl", f"{OPENAI_URL}/{part}.pkl"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            say(f"Fetching {url}")
            with published(path, by_any_node=True) as draft:
                try:
                    torch.hub.download_url_to_file(url, str(draft), progress=console.is_terminal)
                    _read_pickle(draft, part)  # so that an error page is not kept
                except (OSError, HTTPException, UserError) as error:
                    raise UserError(
                        f"--tokenizer: could not fetch {url} ({error}). Download it elsewhere and give the file, or "
                        "train a tokenizer with `beit-adapt tokenizer`."
                    ) from None
    return path


def _from_pickles(encoder: Path, decoder: Path) -> tuple[TokenizerConfig, dict[str, Tensor]]:
    tensors = _read_pickle(encoder, "encoder") | (_read_pickle(decoder, "decoder") if decoder.exists() else {})
    config = TokenizerConfig(
        width=len(tensors["encoder.input.weight"]),
        blocks_per_group=len({name.split(".")[2] for name in tensors if name.startswith("encoder.group_1.")}),
        vocab_size=len(tensors["encoder.output.conv.weight"]),
        code_width=len(tensors["decoder.input.weight"]) if decoder.exists() else TokenizerConfig.code_width,
        has_decoder=decoder.exists(),
    )
    return config, tensors


def is_trained_here(name: str) -> bool:
    return name != OPENAI_TOKENIZER and find_folder(Path(name)) is not None


def open_tokenizer(name: str) -> Tokenizer:
    """Frozen. The decoder, which only pictures need, is taken from a decoder.pkl beside the encoder if there is one."""
    path = Path(name)
    if name == OPENAI_TOKENIZER:
        config, tensors = _from_pickles(_fetch("encoder"), _fetch("decoder"))
    elif folder := find_folder(path):
        config, tensors = read_folder(folder, TokenizerConfig)
    elif (encoder := path if path.is_file() else path / "encoder.pkl").exists():
        config, tensors = _from_pickles(encoder, beside(encoder, "decoder.pkl") / "decoder.pkl")
    else:
        raise UserError(f"--tokenizer: {path} is not a run of `beit-adapt tokenizer`, and holds no encoder.pkl.")
    tokenizer = Tokenizer(config)
    load_strictly(tokenizer, tensors, name)
    return tokenizer.requires_grad_(False).eval()
