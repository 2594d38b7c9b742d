"""The reader of quantised ONNX files."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samebits.backends.backend import Backend
from samebits.backends.exported import Exported
from samebits.backends.onnxruntime import OnnxRuntime
from samebits.backends.options import FOR_PROMPTS
from samebits.errors import optional_module
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.models.onnx_graph.reading import load_sidecars, messages, read_model
from samebits.quantisation.file_outputs import file_outputs
from samebits.quantisation.flaws import EXPORT_AGAIN, Flaw
from samebits.quantisation.layers import unknown_format
from samebits.quantisation.matching import Match
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.onnx_constants import ModelTensors
from samebits.quantisation.onnx_graph import Edit
from samebits.quantisation.onnx_layers import QUANTISED, LayeredGraph
from samebits.quantisation.onnx_restoring import Restorer
from samebits.quantisation.range_checks import Activation

_REQUANTISER = "WeightBiasQuantization"
_UNKNOWN = {"MatMulBnb4": "bitsandbytes' NF4 or FP4", "MatMulFpQ4": "FpQ4"}


class QuantisedOnnx(QuantisedModel):
    def __init__(self, backend: Backend, model: Any) -> None:
        layered = self._layered = LayeredGraph(model)
        self.backend, self._graph, self._restorer = backend, layered.graph, Restorer(layered)
        self.layers, self.unread, self.flaws = layered.layers, list(layered.unread()), list(layered.contradictions())
        if any(tensor.data_type == 10 for tensor in self._graph.stored.values()):
            self.precision = torch.float16

    @classmethod
    def open(cls, backend: Backend, model: Model) -> "QuantisedOnnx | None":
        file = backend.options.get("file") if issubclass(backend.runner, Exported) else None
        if file is None or not (backend.runner is OnnxRuntime or file.suffix.lower() == ".onnx"):
            return None
        content = read_model(file)
        op_types = {node.op_type for node in messages(content, "NodeProto")}
        if not any(map(QUANTISED.search, op_types)):
            return None
        for name in (_UNKNOWN[op_type] for op_type in op_types & _UNKNOWN.keys()):
            raise unknown_format(name)
        if content.functions:
            content = optional_module("onnx.inliner", "onnx").inline_local_functions(content)
        load_sidecars(content, file.parent)
        return cls(backend, content)

    def recipe(self, names: Sequence[str]) -> str:
        return f"nodes_to_exclude={list(dict.fromkeys(names))!r}"

    def instructions(self, names: Sequence[str]) -> str:
        if not self._would_requantise(names):
            return self.recipe(names)
        return (
            f"{self.recipe(names)}\n# Give this to InferenceSession, which may otherwise quantise those layers again:\n"
            f"disabled_optimizers=[{_REQUANTISER!r}]"
        )

    def _would_requantise(self, names: Sequence[str]) -> bool:
        """ONNX Runtime quantises the float weights of a Conv or Gemm that it finds between two quantisers."""
        return self.backend.runner is OnnxRuntime and any(
            place.site.in_float.op_type in ("Conv", "ConvTranspose", "Gemm") and layer.input and layer.output
            for place in self._layered.places
            for layer in place.layers
            if layer.name in names
        )

    def with_float(self, matches: Sequence[Match], folder: Path) -> Backend:
        backend = self._saved(self._restorer.some(matches), folder)
        if self._would_requantise([match.layer.name for match in matches]):
            backend.options["without"] = (*backend.options.get("without", ()), _REQUANTISER)
        return backend

    def _saved(self, edit: Edit, folder: Path, shown: Sequence[str] = ()) -> Backend:
        edit.save(file := folder / f"{uuid.uuid4().hex}.onnx", shown)
        return replace(self.backend, options=self.backend.options | {"file": file})

    def _on_plain_kernels(self, backend: Backend) -> Backend:
        """What a runtime makes of the graph is another question."""
        if OnnxRuntime.missing(backend.options):
            return backend
        options = {key: value for key, value in backend.options.items() if key in ("file", "dtype", *FOR_PROMPTS)}
        return replace(
            backend, runner=OnnxRuntime, options=options | {"opt": "off", "threads": torch.get_num_threads()}
        )

    def unquantised(self, matches: Sequence[Match], module: nn.Module, folder: Path) -> tuple[Backend, float]:
        edit, slack = self._restorer.whole(matches, module)
        return self._on_plain_kernels(self._saved(edit, folder)), slack

    def activations(self, matches: Sequence[Match], model: Model, call: Call, folder: Path) -> Iterator[Activation]:
        """From the graph itself, since it also rounds values that are no layer's input or output."""
        graph = self._graph
        roundings = [node for node in graph.nodes if node.op_type == "QuantizeLinear"]
        roundings = [node for node in roundings if not graph.is_constant(node.output[0])]
        shown = self._values([node.output[0] for node in roundings], matches, model, call, folder)
        titles = {match.layer.name: match.title for match in matches}
        for node, values in zip(roundings, shown.values(), strict=True):
            is_bounded = graph.made_by(graph.origin(node.input[0]), "Softmax", "Sigmoid", "Tanh") is not None
            yield Activation(
                self._layered.between(node, titles), graph.quantiser(node, values.shape), values, is_bounded
            )

    def layer_inputs(self, matches: Sequence[Match], model: Model, call: Call, folder: Path) -> dict[Match, Tensor]:
        inputs = {layer: place.site.in_float.input[0] for place in self._layered.places for layer in place.layers}
        wanted = {match: inputs[match.layer] for match in matches if match.layer.kind != "embedding"}
        values = self._values(list(dict.fromkeys(wanted.values())), matches, model, call, folder)
        return {match: values[name] for match, name in wanted.items()}

    def _values(
        self, names: list[str], matches: Sequence[Match], model: Model, call: Call, folder: Path
    ) -> dict[str, Tensor]:
        """Of the graph without its quantisers."""
        if not names:
            return {}
        backend = self._on_plain_kernels(self._saved(self._restorer.whole(matches, model.module)[0], folder, names))
        return dict(zip(names, file_outputs(backend, model, call), strict=True))

    def float_flaws(self, matches: Sequence[Match], module: nn.Module) -> list[Flaw]:
        return [*self._lost_activations(matches), *self._changed_weights(module)]

    def _lost_activations(self, matches: Sequence[Match]) -> Iterator[Flaw]:
        """A quantiser takes a ReLU out where the output's range starts at zero, and then nothing else does its work."""
        graph, results = self._graph, {layer: place.result for place in self._layered.places for layer in place.layers}
        clamped = {graph.origin(node.input[0]) for node in graph.nodes if node.op_type in ("Relu", "Clip")}
        for match in matches:
            output = match.layer.output
            lacks_relu = match.source.bounds[0] == 0 and graph.origin(results[match.layer]) not in clamped
            if lacks_relu and output is not None and torch.as_tensor(output.zero != output.lowest).any():
                found = "no ReLU follows it as in the model, and its output's zero point lets negative values through"
                fix = "Check that the float export has that ReLU, and that the quantiser keeps it or its zero point."
                yield Flaw("calibration", match.title, found, fix)

    def _changed_weights(self, module: nn.Module) -> Iterator[Flaw]:
        graph, tensors = self._graph, ModelTensors(module)
        layers = {node.output[0] for place in self._layered.places for node in (place.site.node, place.adding) if node}
        for node in graph.nodes:
            if node.output[0] in layers or graph.is_constant(node.output[0]):
                continue
            for constant in map(graph.constant, filter(graph.is_constant, node.input)):
                is_weight = constant.type in (1, 10) and constant.values.numel() >= 8
                if is_weight and (name := tensors.changed_from(constant)):
                    yield Flaw("weights", f"{node.name} ({name})", "it has other values than the model", EXPORT_AGAIN)
