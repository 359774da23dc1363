"""Names the usual slips in calling a model from Python. Floats up to 255 would silently give one class for all."""

import warnings

import torch
from torch import Tensor, nn

# Far enough from [0, 1] that added noise passes.
MAX_FLOAT, MIN_FLOAT = 16, -0.9


def _values_can_be_read(images: Tensor) -> bool:
    if torch.compiler.is_compiling() or images.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(images):
        return False
    return images.numel() > 0 and not (images.is_cuda and torch.cuda.is_current_stream_capturing())


def check_images(_: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
    """A forward pre-hook. It waits for a GPU on floats, so our own commands go without it."""
    images = arguments[0] if arguments else keywords.get("images")
    if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3:
        found = list(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise ValueError(f"Images must be an RGB tensor of shape [batch, 3, height, width], not {found}.")
    if not images.is_floating_point():
        if images.dtype != torch.uint8:
            raise ValueError(f"Images must be uint8, or floats in [0, 1], not {images.dtype}.")
    elif _values_can_be_read(images):
        lowest, highest = torch.stack(images.detach().aminmax()).tolist()
        if highest > MAX_FLOAT:
            raise ValueError(f"Floats must lie in [0, 1], but these reach {highest:.0f}. Divide them by 255.")
        if lowest < MIN_FLOAT:  # only a warning, since a trial with torch.randn is harmless
            warnings.warn("These images seem normalised already. Give floats in [0, 1].", stacklevel=2)
