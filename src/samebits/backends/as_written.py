"""Runners that compute a user's quantised file as its graph says, which is the standard for the real runtimes.

Inside `leeway.granted` they run it as an honest runtime might instead.
"""

from typing import Any, ClassVar

import torch

from samebits import trees
from samebits.backends.conversions import OpenAxes
from samebits.backends.exported import Exported, Flat
from samebits.backends.graph import Graph, Outputs, Port
from samebits.backends.openvino import OpenVino
from samebits.backends.openvino_float import in_float
from samebits.backends.runner import Evidence
from samebits.errors import CannotRun
from samebits.models.onnx_graph import leeway
from samebits.models.onnx_graph.module import load_onnx


class OnnxAsWritten(Exported):
    summary = "the ONNX graph, run node by node"

    def convert(self, flat: Flat, example: trees.Leaves, open_axes: OpenAxes) -> Graph:
        raise CannotRun("It takes only a file.")

    def load_file(self) -> Graph:
        module: Any = load_onnx(str(self.options["file"])).module
        # The module takes any number of samples, even where the file fixes it.
        ports = [
            Port(port.name, (None, *port.shape[1:]) if port.shape else None, port.dtype)
            for port in module.outline.inputs
        ]

        @torch.no_grad()
        def run(feed: trees.Leaves) -> Outputs:
            try:
                found = module(**feed)
            except NotImplementedError as error:
                raise CannotRun(str(error)) from None
            return found if isinstance(found, dict) else {module.outline.outputs[0]: found}

        return Graph(ports, run)

    def evidence(self) -> Evidence:
        return Evidence(f"torch {torch.__version__}", self.precision, None, self.work)


class IrAsWritten(OpenVino):
    summary = "the IR's graph, run in float32 arithmetic"
    settings: ClassVar[dict[str, Any]] = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}

    def load_file(self) -> Graph:
        graph = self._load(self._read_in_float, "the graph in float")
        *ports, switch = graph.ports
        return Graph(ports, lambda feed: graph.run(feed | {switch.name: torch.tensor(float(bool(leeway.current())))}))

    def _read_in_float(self) -> Any:
        model = self._core.read_model(self.options["file"])
        in_float(model, self.options["epsilon"])
        return model
