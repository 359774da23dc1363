"""A network as one ONNX file, which onnxruntime must reproduce at two input sizes before it is kept."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.export import Dim

from beit_adapt.console import say
from beit_adapt.errors import UserError
from beit_adapt.models.architectures import Size, ViTConfig
from beit_adapt.models.networks import HRDASegmenter, Network, Segmenter
from beit_adapt.models.positions import MAX_EXPORTED_SIDE
from beit_adapt.publishing import filled

MODEL_FILE = "model.onnx"
TOLERANCE = 1e-3  # of the largest output
SIZE_STEP = 32


def _outputs(model: Network, images: Tensor) -> list[np.ndarray]:
    outputs = model(images)
    return [output.numpy() for output in (outputs if isinstance(outputs, list) else [outputs])]


def _check(path: Path, model: Network, shapes: list[tuple[int, ...]]) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for shape in shapes:
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        pairs = zip(session.run(None, {"images": images.numpy()}), _outputs(model, images), strict=True)
        error = max(np.abs(theirs - ours).max() / np.abs(ours).max() for theirs, ours in pairs)
        if not error <= TOLERANCE:
            raise UserError(f"onnxruntime is off by {error:.1e} on an input of {list(shape)}, so nothing was written.")
        say(f"On an input of {list(shape)}, onnxruntime agrees to {error:.1e}.")


def _free_sizes(model: Network) -> str:
    shape = model.config.architecture
    if isinstance(shape, ViTConfig) and shape.relative_positions != "none":
        return f"images of up to {MAX_EXPORTED_SIDE * shape.patch_size} pixels a side"
    return "any size"


@torch.no_grad()
def export_onnx(model: Network, folder: Path, size: Size | None) -> None:
    """The batch is always free. So are height and width, unless `size` is given or HRDA's windows depend on them."""
    fixed = size is not None or isinstance(model, HRDASegmenter)
    height, width = size or model.config.image_size
    shape = model.config.architecture
    if isinstance(shape, ViTConfig) and not isinstance(model, Segmenter) and min(height, width) < shape.patch_size:
        raise UserError(f"--size: each side must hold a patch of {shape.patch_size} pixels.")
    traced = (height, width) if fixed else (height + SIZE_STEP, width + 3 * SIZE_STEP)
    free = {0: Dim.DYNAMIC} if fixed else dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
    names = ["logits"] if model.config.head else [f"level{number}" for number in range(4)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    say("Exporting, which takes a few seconds for each block.")
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (torch.zeros(2, 3, *traced),),
            dynamic_shapes=(free,),
            input_names=["images"],
            output_names=names,
            verbose=False,
        )
    assert program is not None
    axes = zip(program.model.graph.inputs[0].shape or (), ("batch", "channels", "height", "width"), strict=True)
    program.rename_axes({str(axis): name for axis, name in axes if not isinstance(axis, int)})
    program.model.metadata_props.update({name: json.dumps(value) for name, value in asdict(model.config).items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    with filled(folder) as draft:
        program.save(draft / MODEL_FILE)
        unseen = (3, 3, height, width) if fixed else (2, 3, *reversed(traced))
        _check(draft / MODEL_FILE, model, [(1, 3, height, width), unseen])
    sizes = f"images {height} high and {width} wide" if fixed else _free_sizes(model)
    say(f"Wrote {folder / MODEL_FILE}, for {sizes}.")
