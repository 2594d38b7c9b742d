"""The table of readers."""

from samebits.backends.backend import Backend
from samebits.models.model import Model
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.module_model import QuantisedModule
from samebits.quantisation.onnx_model import QuantisedOnnx
from samebits.quantisation.openvino_model import QuantisedIr

READERS: list[type[QuantisedModel]] = [
    QuantisedOnnx,
    QuantisedModule,
    QuantisedIr,
]


def open_quantised(backend: Backend, model: Model) -> QuantisedModel | None:
    """None for a float backend or an opaque callable. A format that no reader knows raises `CannotRun`."""
    return next(filter(None, (reader.open(backend, model) for reader in READERS)), None)
