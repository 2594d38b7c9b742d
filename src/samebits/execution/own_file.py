"""Where the model is an ONNX file, the runtimes load that file, and nothing is exported."""

from dataclasses import replace

import torch
from torch import nn

from samebits.backends.backend import Backend
from samebits.backends.exported import Exported
from samebits.models.model import Model
from samebits.models.onnx_graph.module import OnnxModule


def on_own_file(backend: Backend, model: Model) -> Backend:
    module = model.module
    if not (isinstance(module, OnnxModule) and issubclass(backend.runner, Exported)) or "file" in backend.options:
        return backend
    # A quantised model's own precision is int8, which needs no declaring.
    own = {"dtype": torch.int8} if module.quantised else {}
    return replace(backend, options=own | backend.options | {"file": module.file, "is_model": True})


def module_for(backend: Backend, model: Model) -> nn.Module:
    """As much of the model as the backend needs."""
    module = model.module
    return module.outline if isinstance(module, OnnxModule) and issubclass(backend.runner, Exported) else module
