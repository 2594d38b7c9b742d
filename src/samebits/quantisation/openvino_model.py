"""The reader of quantised OpenVINO IR, as NNCF writes it: FakeQuantize, FakeConvert and compressed weights."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samebits.backends import openvino_graph as graph
from samebits.backends.backend import Backend
from samebits.backends.openvino import OpenVino, load_openvino
from samebits.backends.openvino_graph import kind, sources
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.quantisation.file_outputs import file_outputs
from samebits.quantisation.layers import Kind, QuantisedLayer, Quantiser
from samebits.quantisation.matching import Match
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.onnx_constants import ModelTensors
from samebits.quantisation.onnx_graph import Constant
from samebits.quantisation.openvino_values import quantiser_of, steps_of, values_of
from samebits.quantisation.range_checks import Activation

_ROUNDING = ("FakeQuantize", "FakeConvert")
_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "MaxPool", "Gather", "Slice", "StridedSlice", "VariadicSplit")
"""NNCF puts a layer's quantiser above these."""
_ELEMENTWISE = ("Add", "Subtract", "Multiply", "Divide", "Concat", "Select", "ShapeOf")
"""NNCF quantises their constants as it does their activations."""
_SMOOTHING = ("nncf_smooth_quant", "awq_mul")
"""How the names end of the nodes by which NNCF rescales a layer's input."""


def _readers(value: Any) -> list[Any]:
    """The nodes that read more than its shape."""
    nodes = (reader.get_node() for reader in value.get_target_inputs())
    return [node for node in nodes if node.get_type_name() != "ShapeOf"]


def _next(value: Any, *kinds: str) -> Any:
    """The output of the only node that reads the value, if that is one of these."""
    readers = _readers(value)
    return readers[0].output(0) if len(readers) == 1 and readers[0].get_type_name() in kinds else None


def _path_to_input(node: Any) -> list[Any]:
    """The values from a layer's input back to its quantiser, or to where one would be."""
    path = [node.input_value(0)]
    while kind(path[-1]) in _MOVES:
        path.append(sources(path[-1])[0])
    return path


def _is_shared(path: list[Any]) -> bool:
    """Whether other nodes read the quantised values after they were moved. One that reads them directly can part."""
    return any(len(_readers(value)) > 1 for value in path[:-1])


def _is_transposed(node: Any) -> bool:
    return node.get_type_name() == "MatMul" and not node.get_attributes()["transpose_b"]


def _bias(node: Any, fixed: set[Any]) -> tuple[Any, Any]:
    """The layer's result, and the input at which a constant with a value for each feature joins it, if one does."""
    result = node.output(0)
    scaled = _next(result, "Multiply")
    if scaled and (alpha := sources(scaled)[1]) in fixed and bool((values_of(alpha) == 1).all()):
        result = scaled
    added, axis = _next(result, "Add"), -1 if node.get_type_name() == "MatMul" else 1
    features = result.get_partial_shape()
    for term in added.get_node().inputs() if added and features.rank.is_static else ():
        shape = term.get_partial_shape()
        while term.get_source_output() not in fixed and kind(term.get_source_output()) == "Reshape":
            term = term.get_source_output().get_node().input(0)
        if term.get_source_output() in fixed and shape.is_static:
            sizes = torch.Size([1] * len(features) + list(shape.to_shape()))[-len(features) :]
            if features[axis].is_static and sizes[axis] == features[axis].get_length() == sizes.numel():
                return added, term
    return result, None


def _between(rounded: Any, titles: dict[str, str]) -> str:
    """The nodes on both sides of a quantiser."""
    source, moved = sources(rounded)[0], rounded
    while after := _next(moved, *_MOVES):
        moved = after
    before = "the input " * (kind(source) == "Parameter") + source.get_node().get_friendly_name()
    readers = sorted(node.get_friendly_name() for node in _readers(moved))[:3]
    return f"{titles.get(before, before)} to {', '.join(titles.get(name, name) for name in readers)}"


def _store(term: Any, values: Tensor) -> None:
    """Put other values in the place of a node's constant input."""
    old = term.get_source_output()
    term.replace_source_output(graph.constant_like(values.reshape(list(old.get_shape())).numpy(force=True), old))


class QuantisedIr(QuantisedModel):
    def __init__(self, backend: Backend, model: Any) -> None:
        self.backend, self._fixed = backend, graph.constants(model)
        self._places: dict[QuantisedLayer, tuple[int, int]] = {}
        """Each layer's node, by its position in the graph, and the place of the weight among its inputs."""
        self._roundings: dict[int, Quantiser] = {}
        """The activation quantisers, by their positions."""
        self._nodes = nodes = model.get_ordered_ops()
        if any(node.get_type_name() == "Constant" and graph.element(node.output(0)) == "f16" for node in nodes):
            self.precision = torch.float16
        positions, unread = {node.get_name(): position for position, node in enumerate(nodes)}, []
        for node, place in graph.quantised_weights(model, self._fixed):
            if layer := self._layer(node, place):
                self._places[layer] = positions[node.get_name()], place
            elif node.get_type_name() not in _ELEMENTWISE:
                unread.append(node)
        for node in (node for node in nodes if node.get_type_name() in _ROUNDING and node.output(0) not in self._fixed):
            if quantiser := self._quantiser(node.output(0)):
                self._roundings[positions[node.get_name()]] = quantiser
            else:
                unread.append(node)
        self.layers = list(self._places)
        self.unread = [f"{node.get_friendly_name()} ({node.get_type_name()})" for node in unread]

    @classmethod
    def open(cls, backend: Backend, model: Model) -> "QuantisedIr | None":
        file = backend.options.get("file") if issubclass(backend.runner, OpenVino) else None
        if file is None or file.suffix.lower() != ".xml":
            return None
        try:
            content = load_openvino().Core().read_model(file)
        except RuntimeError:
            # The backend says why, when it loads the file.
            return None
        found = cls(backend, content)
        return found if found.layers or found.unread else None

    def _layer(self, node: Any, place: int) -> QuantisedLayer | None:
        operator, stored = node.get_type_name(), node.input_value(place)
        rank = len(stored.get_shape())
        if operator == "Gather" and place == 0 and rank == 2 and not values_of(node.input_value(2)).any():
            layer_kind: Kind = "embedding"
        elif operator == "MatMul" and place == 1 and rank == 2 and not node.get_attributes()["transpose_a"]:
            layer_kind = "linear"
        elif "Convolution" in operator and operator in graph.WEIGHTED and place == 1:
            layer_kind = "convolution"
        else:
            return None
        step, format_name = steps_of(stored)
        weight, step = (
            part.T if _is_transposed(node) else part.flatten(0, 1) if operator.startswith("Group") else part
            for part in (values_of(stored), step)
        )
        layer = QuantisedLayer(node.get_friendly_name(), layer_kind, format_name, weight, step)
        return layer if layer_kind == "embedding" else self._with_output(self._with_input(layer, node), node)

    def _with_input(self, layer: QuantisedLayer, node: Any) -> QuantisedLayer:
        path = _path_to_input(node)
        source = path[-1]
        if kind(source) in _ROUNDING:
            keeps_axes = all(kind(value) == "MaxPool" for value in path[:-1])
            layer = replace(layer, input=self._on_features(source, layer, keeps_axes), shares_input=_is_shared(path))
            source = sources(source)[0]
        if kind(source) == "Multiply" and source.get_node().get_friendly_name().endswith(_SMOOTHING):
            scale = values_of(next(factor for factor in sources(source) if factor in self._fixed))
            layer = replace(layer, input_scale=scale.flatten() if layer.kind == "linear" else scale)
        return layer

    def _with_output(self, layer: QuantisedLayer, node: Any) -> QuantisedLayer:
        result, term = _bias(node, self._fixed)
        if term is not None:
            bias = values_of(term.get_source_output()).flatten()
            # A file is saved with its floats in half precision, unless the user says otherwise.
            layer = replace(
                layer, bias=bias, bias_step=bias.abs() * 2**-10 if torch.equal(bias.half().float(), bias) else 0
            )
        rounded = _next(_next(result, "Relu") or result, *_ROUNDING)
        # It belongs to the node that reads it, so it stays when this one is ignored.
        return replace(layer, output=rounded and self._on_features(rounded, layer, True), shares_output=True)

    def _quantiser(self, rounded: Any) -> Quantiser | None:
        return quantiser_of(rounded) if self._fixed.issuperset(sources(rounded)[1:]) else None

    def _on_features(self, rounded: Any, layer: QuantisedLayer, keeps_axes: bool) -> Quantiser | None:
        """With ranges that broadcast against the layer's activations, however many leading axes those have."""
        found = self._quantiser(rounded)
        if found is None or found.scale is None or (found.scale.numel() > 1 and not keeps_axes):
            return None
        trailing = layer.weight.ndim - 2

        def shaped(values: Tensor | float) -> Tensor:
            values = torch.as_tensor(values)
            return values.reshape(()) if values.numel() == 1 else values.reshape(-1, *[1] * trailing)

        fits = found.scale.numel() == 1 or found.scale.shape[-1 - trailing] == found.scale.numel()
        return replace(found, scale=shaped(found.scale), zero=shaped(found.zero)) if fits else None

    def recipe(self, names: Sequence[str]) -> str:
        return f"ignored_scope=nncf.IgnoredScope(names={list(dict.fromkeys(names))!r})"

    def with_float(self, matches: Sequence[Match], folder: Path) -> Backend:
        return self._saved(self._with_float(matches)[0], folder)

    def _with_float(self, matches: Sequence[Match]) -> tuple[Any, list[Any]]:
        """A fresh copy of the graph, and its nodes in the order that they had before the change."""
        model = load_openvino().Core().read_model(self.backend.options["file"])
        nodes, fixed = model.get_ordered_ops(), graph.constants(model)
        for match in matches:
            position, place = self._places[match.layer]
            node = nodes[position]
            _store(node.input(place), match.weight.T if _is_transposed(node) else match.weight)
            path = _path_to_input(node)
            if match.layer.input is not None and not match.layer.shares_input and kind(path[-1]) in _ROUNDING:
                reader = path[-2].get_node() if path[1:] else node
                reader.input(0).replace_source_output(sources(path[-1])[0])
            if match.layer.bias is not None and match.bias is not None:
                _store(_bias(node, fixed)[1], match.bias)
        return model, nodes

    def _saved(self, model: Any, folder: Path, **options: Any) -> Backend:
        load_openvino().save_model(model, file := folder / f"{uuid.uuid4().hex}.xml", compress_to_fp16=False)
        return replace(self.backend, options=self.backend.options | options | {"file": file})

    def _without_quantisers(self, matches: Sequence[Match]) -> tuple[Any, list[Any]]:
        """The graph in float, and the values that its activation quantisers got."""
        model, nodes = self._with_float(matches)
        for node in (node for node in nodes if node.get_type_name() in _ROUNDING):
            for reader in node.output(0).get_target_inputs():
                reader.replace_source_output(node.input_value(0))
            node.input_value(0).get_tensor().add_names(node.output(0).get_names())
        return model, [nodes[position].input_value(0) for position in self._roundings]

    def unquantised(self, matches: Sequence[Match], module: nn.Module, folder: Path) -> tuple[Backend, float]:
        model, tensors, slack = self._without_quantisers(matches)[0], ModelTensors(module), 0.0
        for node, place in list(graph.quantised_weights(model, graph.constants(model))):
            stored = node.input_value(place)
            constant = Constant(values_of(stored), 1, steps_of(stored)[0])
            if (source := tensors.source_of(constant)) is None:
                slack += float(steps_of(stored)[0].norm() / constant.values.norm().clamp(min=1e-30))
            else:
                _store(node.input(place), source)
        return self._saved(model, folder, dtype=torch.float32), slack

    def activations(self, matches: Sequence[Match], model: Model, call: Call, folder: Path) -> Iterator[Activation]:
        """From the graph itself, since it also rounds values that are no layer's input or output."""
        if not self._roundings:
            return
        content, values = self._without_quantisers(matches)
        results = [graph.operators().result(value) for value in values]
        shown = load_openvino().Model(results, content.get_sinks(), content.get_parameters())
        outputs = file_outputs(self._saved(shown, folder, dtype=torch.float32), model, call)
        titles = {match.layer.name: match.title for match in matches}
        for (position, quantiser), got in zip(self._roundings.items(), outputs, strict=True):
            rounded = self._nodes[position].output(0)
            is_bounded = kind(sources(rounded)[0]) in ("Softmax", "Sigmoid", "Tanh")
            yield Activation(_between(rounded, titles), quantiser, got, is_bounded)
