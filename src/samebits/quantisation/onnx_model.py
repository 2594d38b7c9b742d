"""The reader of quantised ONNX files."""

import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samebits.backends.backend import Backend
from samebits.backends.exported import Exported
from samebits.backends.onnxruntime import OnnxRuntime
from samebits.backends.options import FOR_PROMPTS
from samebits.errors import CannotRun, optional_module
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.models.onnx_graph.reading import load_sidecars, messages, read_model
from samebits.quantisation.file_outputs import file_outputs
from samebits.quantisation.flaws import Flaw
from samebits.quantisation.layers import QuantisedLayer, Quantiser
from samebits.quantisation.matching import Match
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.onnx_constants import ModelTensors
from samebits.quantisation.onnx_graph import MOVES, Constant, Edit, OnnxGraph, make_node
from samebits.quantisation.onnx_qlinear import as_qdq
from samebits.quantisation.onnx_sites import Site, find_sites
from samebits.quantisation.range_checks import Activation

_QUANTISED = re.compile(r"Quantize|Dequantize|Integer|NBits|Bnb4|FpQ4|^Q[A-Z]")
_PAIR = ("QuantizeLinear", "DequantizeLinear")
_HAVE_INTEGER_FORMS = (
    *MOVES,
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where"),
    *("AveragePool", "GlobalAveragePool", "Resize", "Pad"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
)
_UNKNOWN = {"MatMulBnb4": "bitsandbytes' NF4 or FP4", "MatMulFpQ4": "FpQ4"}


@dataclass(frozen=True, eq=False)
class _Place:
    """A site with its layers, and the nodes around it that belong to them."""

    site: Site
    layers: list[QuantisedLayer]
    adding: Any
    """The Add of its bias, if that is a node of its own."""
    rounding: list[Any]
    """The QuantizeLinear nodes on its input and its outputs."""
    result: str


class QuantisedOnnx(QuantisedModel):
    def __init__(self, backend: Backend, model: Any) -> None:
        self.backend, self._graph = backend, OnnxGraph(model, as_qdq(model.graph.node))
        self._places = [self._place(site) for site in find_sites(self._graph)]
        # Each operator that reads a Gather's levels dequantises them for itself, and all are one layer.
        firsts: dict[tuple[Any, ...], list[QuantisedLayer]] = {}
        for place in self._places:
            place.layers[:] = firsts.setdefault(
                (place.site.name, place.site.slot, *place.site.node.input), place.layers
            )
        self.layers = [layer for layers in firsts.values() for layer in layers]
        self.unread, self.flaws = list(self._unread()), list(self._contradictions())
        if any(tensor.data_type == 10 for tensor in self._graph.stored.values()):
            self.precision = torch.float16

    @classmethod
    def open(cls, backend: Backend, model: Model) -> "QuantisedOnnx | None":
        file = backend.options.get("file") if issubclass(backend.runner, Exported) else None
        if file is None or not (backend.runner is OnnxRuntime or file.suffix.lower() == ".onnx"):
            return None
        content = read_model(file)
        op_types = {node.op_type for node in messages(content, "NodeProto")}
        if not any(map(_QUANTISED.search, op_types)):
            return None
        for name in (_UNKNOWN[op_type] for op_type in op_types & _UNKNOWN.keys()):
            raise CannotRun(
                f"it is quantised to {name}, a format that samebits does not know: use int8, int4 or float8."
            )
        if content.functions:
            content = optional_module("onnx.inliner", "onnx").inline_local_functions(content)
        load_sidecars(content, file.parent)
        return cls(backend, content)

    def _unread(self) -> Iterator[str]:
        """Quantised operators that still count once every site is in float."""
        in_float = {place.site.node.output[0]: place.site.in_float for place in self._places}
        needed = set(self._graph.outputs)
        for node in (in_float.get(node.output[0], node) for node in reversed(self._graph.nodes)):
            for inner in messages(node, "NodeProto") if needed.intersection(node.output) else ():
                needed.update(inner.input)
                if _QUANTISED.search(inner.op_type) and (inner is not node or inner.op_type not in _PAIR):
                    yield f"{inner.name or inner.output[0]} ({inner.op_type})"

    def _place(self, site: Site) -> _Place:
        graph, weight = self._graph, site.weight
        if weight is None or weight.step is None or weight.values.ndim < 2:
            return _Place(site, [], None, [], "")
        values, step = (part.T if site.is_transposed else part for part in (weight.values, weight.step))
        adding, bias = (
            (None, site.bias) if site.bias or site.kind == "embedding" else self._added_bias(site, len(values))
        )
        result = (adding or site.node).output[0]
        restoring = graph.made_by(site.in_float.input[0], "DequantizeLinear") if site.kind != "embedding" else None
        before, after = restoring and graph.rounding_of(restoring), graph.read_by(result, "QuantizeLinear")
        between = adding and graph.read_by(site.node.output[0], "QuantizeLinear")
        layer = QuantisedLayer(
            site.name,
            site.kind,
            weight.format,
            values,
            step,
            input=self._static(restoring, values) or site.dynamic,
            output=self._static(after, values),
            shares_input=bool(before) and self._serves_others(before, [site.node]),
            shares_output=bool(after) and self._serves_others(after, [site.node]),
        )
        if bias:
            stored = graph.constant(bias)
            layer = replace(
                layer, bias=stored.values.flatten(), bias_step=0 if stored.step is None else stored.step.flatten()
            )
        layers = [_part(layer, rows) for rows in torch.arange(len(values)).split(site.parts)] if site.parts else [layer]
        return _Place(site, layers, adding, list(filter(None, [before, between, after])), result)

    def _static(self, node: Any, weight: Tensor) -> Quantiser | None:
        return None if node is None else self._graph.quantiser(node, weight.shape)

    def _added_bias(self, site: Site, outputs: int) -> tuple[Any, str]:
        """The Add that follows, and its constant, if that has one value for each output feature."""
        graph, name = self._graph, site.node.output[0]
        for op_type in _PAIR:
            name = name if (node := graph.read_by(name, op_type)) is None else node.output[0]
        adding = graph.read_by(name, "Add")
        for bias in filter(graph.is_constant, adding.input if adding else ()):
            shape = graph.constant(bias).values.shape
            trailing = site.weight.values.ndim - 2 if site.weight else 0
            if shape.numel() == outputs and len(shape) > trailing and shape[-1 - trailing] == outputs:
                return adding, bias
        return None, ""

    def _restorings(self, rounding: Any) -> list[Any]:
        return list(self._graph.readers.get(rounding.output[0], []))

    def _serves_others(self, rounding: Any, in_float: Collection[Any]) -> bool:
        """Whether a quantised operator besides these makes or reads the value that this node rounds."""
        graph, restorings = self._graph, self._restorings(rounding)
        if any(node.op_type != "DequantizeLinear" for node in restorings):
            return True
        readers = [reader for node in restorings for reader in graph.readers.get(node.output[0], [])]
        neighbours = [node for node in (graph.maker.get(rounding.input[0]), *readers) if node is not None]
        return any(self._is_quantised(node) and all(node is not kept for kept in in_float) for node in neighbours)

    def _is_quantised(self, node: Any) -> bool:
        graph = self._graph
        if node.op_type not in _HAVE_INTEGER_FORMS or not graph.read_by(node.output[0], "QuantizeLinear"):
            return False
        operands = node.input[: 2 if node.op_type.endswith(("Normalization", "Conv", "MatMul", "Gemm")) else 1]
        return node.op_type == "Where" or all(graph.made_by(name, "DequantizeLinear") for name in operands)

    def recipe(self, names: Sequence[str]) -> str:
        return f"nodes_to_exclude={list(dict.fromkeys(names))!r}"

    def with_float(self, matches: Sequence[Match], folder: Path) -> Backend:
        edit, by_layer = Edit(self._graph), {match.layer: match for match in matches}
        chosen = [place for place in self._places if any(layer in by_layer for layer in place.layers)]
        kept = [place.site.node for place in chosen]
        # A fused node is in float as a whole.
        for place in (place for place in self._places if any(place.site.node is node for node in kept)):
            self._put_in_float(edit, place, by_layer, keeps_add=True)
        for place in chosen:
            for rounding in place.rounding:
                bounds = self._bounds(rounding, by_layer)
                for restoring in () if self._serves_others(rounding, kept) else self._restorings(rounding):
                    edit.replace(restoring, *_bounded(edit, rounding.input[0], restoring.output[0], *bounds))
        return self._saved(edit, folder)

    def _saved(self, edit: Edit, folder: Path, shown: Sequence[str] = ()) -> Backend:
        edit.save(file := folder / f"{uuid.uuid4().hex}.onnx", shown)
        return replace(self.backend, options=self.backend.options | {"file": file})

    def _without_quantisers(self, matches: Sequence[Match], module: nn.Module) -> tuple[Edit, float]:
        graph, edit, by_layer = self._graph, Edit(self._graph), {match.layer: match for match in matches}
        for place in self._places:
            self._put_in_float(edit, place, by_layer, keeps_add=False)
        tensors, needed, noise = ModelTensors(module), edit.needed(), 0.0
        for node in (node for node in graph.nodes if node.op_type in _PAIR and not edit.has_replaced(node)):
            if not graph.is_constant(node.output[0]):
                bounds = self._bounds(node, by_layer) if node.op_type == "QuantizeLinear" else (-torch.inf, torch.inf)
                edit.replace(node, *_bounded(edit, node.input[0], node.output[0], *bounds))
            elif node.op_type == "DequantizeLinear" and node.output[0] in needed:
                constant = graph.constant(node.output[0])
                if (values := tensors.source_of(constant)) is None:
                    values, noise = constant.values, noise + _noise(constant) ** 2
                edit.replace(node, make_node("Identity", [edit.store(values, constant.type)], node.output))
        return edit, 3 * noise**0.5

    def _on_plain_kernels(self, backend: Backend) -> Backend:
        """What a runtime makes of the graph is another question."""
        if OnnxRuntime.missing(backend.options):
            return backend
        options = {key: value for key, value in backend.options.items() if key in ("file", "dtype", *FOR_PROMPTS)}
        return replace(
            backend, runner=OnnxRuntime, options=options | {"opt": "off", "threads": torch.get_num_threads()}
        )

    def unquantised(self, matches: Sequence[Match], module: nn.Module, folder: Path) -> tuple[Backend, float]:
        edit, slack = self._without_quantisers(matches, module)
        return self._on_plain_kernels(self._saved(edit, folder)), slack

    def activations(self, matches: Sequence[Match], model: Model, call: Call, folder: Path) -> Iterator[Activation]:
        """From the graph itself, since it also rounds values that are no layer's input or output."""
        graph = self._graph
        roundings = [node for node in graph.nodes if node.op_type == "QuantizeLinear"]
        if not (roundings := [node for node in roundings if not graph.is_constant(node.output[0])]):
            return
        edit, _ = self._without_quantisers(matches, model.module)
        backend = self._on_plain_kernels(self._saved(edit, folder, [node.output[0] for node in roundings]))
        titles = {match.layer.name: match.title for match in matches}
        for node, values in zip(roundings, file_outputs(backend, model, call), strict=True):
            is_bounded = graph.made_by(graph.origin(node.input[0]), "Softmax", "Sigmoid", "Tanh") is not None
            yield Activation(self._between(node, titles), graph.quantiser(node, values.shape), values, is_bounded)

    def _between(self, rounding: Any, titles: dict[str, str]) -> str:
        """The operators on both sides of a quantiser. A layer's name stands for the Add of its bias too."""
        graph = self._graph
        results = {place.result: place.site.name for place in self._places}
        maker = graph.maker.get(source := rounding.input[0])
        readers = [reader for node in self._restorings(rounding) for reader in graph.readers.get(node.output[0], [])]
        before = f"the input {source}" if maker is None else results.get(source) or maker.name or source
        after = [titles.get(node.name, node.name) for node in readers if node.name and node.op_type != "Shape"]
        return " to ".join(filter(None, [titles.get(before, before), ", ".join(after[:3])]))

    def _contradictions(self) -> Iterator[Flaw]:
        """Levels that are read with another scale or zero point than they were made with."""
        graph = self._graph
        for restoring in (node for node in graph.nodes if node.op_type == "DequantizeLinear"):
            rounding = graph.rounding_of(restoring)
            if rounding is None or rounding.input[1:] == restoring.input[1:] or graph.is_constant(rounding.output[0]):
                continue
            made, read = (graph.quantiser(node, (1,)) for node in (rounding, restoring))
            assert made.scale is not None and read.scale is not None
            gain = float((read.scale / made.scale).log().abs().max().exp())
            if gain > 1.01 or torch.as_tensor(made.zero != read.zero).any():
                other = f"a scale {gain:.3g} times off" if gain > 1.01 else "another zero point"
                fix = "Quantise it again, so that both sides of this value have the same scale and zero point."
                yield Flaw("calibration", self._between(rounding, {}), f"its levels are read with {other}", fix)

    def changed_weights(self, module: nn.Module) -> list[str]:
        graph, tensors = self._graph, ModelTensors(module)
        layers = {node.output[0] for place in self._places for node in (place.site.node, place.adding) if node}
        others = (
            node for node in graph.nodes if node.output[0] not in layers and not graph.is_constant(node.output[0])
        )
        held = ((node, graph.constant(name)) for node in others for name in filter(graph.is_constant, node.input))
        floats = (
            (node, constant) for node, constant in held if constant.type in (1, 10) and constant.values.numel() > 7
        )
        return [f"{node.name} ({name})" for node, constant in floats if (name := tensors.changed_from(constant))]

    def _put_in_float(self, edit: Edit, place: _Place, matches: dict[QuantisedLayer, Match], keeps_add: bool) -> None:
        """A quantiser takes the Add of a bias for an operator of its own, which a recipe does not name."""
        site, output = place.site, place.site.node.output[0]
        if not edit.has_replaced(site.node):
            edit.replace(site.node, site.in_float)
        if site.weight is None:
            return
        parts = [matches.get(layer, layer) for layer in place.layers]
        weight = torch.cat([part.weight for part in parts]) if parts else site.weight.values
        edit.rewire(site.node, site.slot, edit.store(weight.T if site.is_transposed else weight, site.weight.type))
        if not (biases := [part.bias for part in parts if part.bias is not None]):
            return
        bias = torch.cat(biases)
        if place.adding is not None:
            if keeps_add:
                return
            slot = next(slot for slot, name in enumerate(place.adding.input) if self._graph.is_constant(name))
            edit.rewire(place.adding, slot, edit.store(bias.view(-1, *[1] * (weight.ndim - 2)), site.weight.type))
        elif len(site.in_float.input) > site.bias_slot:
            edit.rewire(site.node, site.bias_slot, edit.store(bias, site.weight.type))
        else:
            edit.append(
                site.node, make_node("Add", [f"{output}/product", edit.store(bias, site.weight.type)], [output])
            )

    def _bounds(self, rounding: Any, matches: dict[QuantisedLayer, Match]) -> tuple[float, float]:
        """Of the ReLU or Clip that the quantiser left out, since this node's range does its work."""
        quantiser = self._graph.quantiser(rounding, (1, 1))
        assert quantiser.scale is not None
        ends = [(level - quantiser.zero) * quantiser.scale for level in (quantiser.lowest, quantiser.highest)]
        least, most, step = float(ends[0].min()), float(ends[1].max()), float(quantiser.scale.max())
        for place in self._places:
            if place.result == rounding.input[0] and (match := matches.get(place.layers[0])):
                lower, upper = match.source.bounds
                return lower if least >= lower - step else -torch.inf, upper if most <= upper + step else torch.inf
        may_hide_relu = self._graph.origin(rounding.input[0]) in self._graph.maker
        return 0.0 if least == 0 and may_hide_relu else -torch.inf, torch.inf


def _bounded(edit: Edit, source: str, target: str, lower: float, upper: float) -> list[Any]:
    if (lower, upper) in ((-torch.inf, torch.inf), (0, torch.inf)):
        return [make_node("Relu" if lower == 0 else "Identity", [source], [target])]
    return [make_node("Clip", [source, *(edit.store(torch.tensor(end)) for end in (lower, upper))], [target])]


def _noise(constant: Constant) -> float:
    """The relative error that rounding gave it. A single value is the end of its own range, and so exact."""
    if constant.step is None or constant.values.numel() == 1:
        return 0.0
    return float(constant.step.double().norm() / 12**0.5 / constant.values.double().norm().clamp(min=1e-30))


def _part(layer: QuantisedLayer, rows: Tensor) -> QuantisedLayer:
    bias = None if layer.bias is None else layer.bias[rows]
    return replace(layer, weight=layer.weight[rows], step=layer.step[rows], bias=bias)
