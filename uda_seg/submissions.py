"""`beit-adapt submit`: the zips that the Cityscapes and ACDC test servers take."""

import io
from pathlib import Path
from zipfile import ZipFile, is_zipfile

import numpy as np
from PIL import Image

from beit_adapt.console import say
from beit_adapt.data.class_sets import CITYSCAPES_CLASSES
from beit_adapt.errors import UserError
from beit_adapt.hardware import inferring
from beit_adapt.mask_files import SIGNATURE
from beit_adapt.models.folder import weights_digest
from beit_adapt.models.loading import load_kind
from beit_adapt.models.networks import Segmenter
from beit_adapt.prediction import masks_for
from beit_adapt.publishing import published
from beit_adapt.segmenting import apply_overrides
from uda_seg.layouts import ACDC, CITYSCAPES, ImageSplit, detect_layout
from uda_seg.settings import SubmitSettings


def _keep_other_zips(path: Path, signature: bytes) -> None:
    if is_zipfile(path):
        with ZipFile(path) as earlier:
            if earlier.comment != signature:
                raise UserError(f"--out: {path} is not from this model, and is not overwritten. Choose another folder.")


def run(settings: SubmitSettings) -> None:
    if detect_layout(settings.data) not in (CITYSCAPES, ACDC):
        raise UserError(f"{settings.data} is neither Cityscapes nor ACDC. For other images, use `beit-adapt predict`.")
    data = ImageSplit(settings.data, settings.split)
    model = load_kind(settings.model, Segmenter)
    if model.class_names != CITYSCAPES_CLASSES:
        raise UserError(f"The test servers need Cityscapes' 19 classes, which {settings.model} does not have.")
    apply_overrides(model, settings)
    ids = np.array(data.layout.ids, dtype=np.uint8)  # labelIds for Cityscapes, trainIds for ACDC
    folder = "labelTrainIds/" if data.layout is ACDC else ""
    path = settings.out / f"{data.layout.name.lower()}_{settings.split}.zip"
    signature = f"{SIGNATURE} {weights_digest(model)}".encode()
    _keep_other_zips(path, signature)
    with inferring(model, settings.precision), published(path) as draft, ZipFile(draft, "w") as archive:
        archive.comment = signature
        for image, mask in zip(data.images, masks_for(model, data.images, settings.workers), strict=True):
            if isinstance(mask, str):  # the servers need every image
                raise UserError(mask)
            encoded = io.BytesIO()
            Image.fromarray(ids[mask]).save(encoded, "PNG")
            archive.writestr(folder + image.name, encoded.getvalue())
    say(f"Wrote {len(data)} masks to {path}.")
