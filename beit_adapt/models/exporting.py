"""`beit-adapt export`."""

from beit_adapt.models.beit_export import export_as_beit
from beit_adapt.models.loading import load_model
from beit_adapt.models.onnx_export import export_onnx
from beit_adapt.publishing import require_empty
from beit_adapt.settings import ExportSettings


def run(settings: ExportSettings) -> None:
    require_empty(settings.out)
    model = load_model(settings.model)
    if settings.format == "onnx":
        export_onnx(model, settings.out, settings.size)
    else:
        export_as_beit(model, settings)
