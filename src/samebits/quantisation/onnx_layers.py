"""The layers of a quantised ONNX graph, and the quantisers between them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from samebits.models.onnx_graph.reading import messages
from samebits.quantisation.flaws import Flaw
from samebits.quantisation.layers import QuantisedLayer, Quantiser
from samebits.quantisation.onnx_graph import MOVES, OnnxGraph
from samebits.quantisation.onnx_qlinear import as_qdq
from samebits.quantisation.onnx_sites import Site, find_sites

QUANTISED = re.compile(r"Quantize|Dequantize|Integer|NBits|Bnb4|FpQ4|^Q[A-Z]")
PAIR = ("QuantizeLinear", "DequantizeLinear")
_HAVE_INTEGER_FORMS = (
    *MOVES,
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where"),
    *("AveragePool", "GlobalAveragePool", "Resize", "Pad"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
)
_FOLLOW_THEIR_INPUT = (
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Slice",
    "Resize",
    "MaxPool",
    "AveragePool",
)
"""ONNX Runtime quantises these only where their input is quantised already."""


@dataclass(frozen=True, eq=False)
class Place:
    """A site with its layers, and the nodes around it that belong to them."""

    site: Site
    layers: list[QuantisedLayer]
    adding: Any
    """The Add of its bias, if that is a node of its own."""
    rounding: list[Any]
    """The QuantizeLinear nodes on its input and its outputs."""
    result: str


class LayeredGraph:
    def __init__(self, model: Any) -> None:
        self.graph = OnnxGraph(model, as_qdq(model.graph.node))
        self.places = [self._place(site) for site in find_sites(self.graph)]
        # Each operator that reads a Gather's levels dequantises them for itself, and all are one layer.
        firsts: dict[tuple[Any, ...], list[QuantisedLayer]] = {}
        for place in self.places:
            key = place.site.name, place.site.slot, *place.site.node.input
            place.layers[:] = firsts.setdefault(key, place.layers)
        self.layers = [layer for layers in firsts.values() for layer in layers]

    def unread(self) -> Iterator[str]:
        """Quantised operators that still count once every site is in float."""
        in_float = {place.site.node.output[0]: place.site.in_float for place in self.places}
        needed = set(self.graph.outputs)
        for node in (in_float.get(node.output[0], node) for node in reversed(self.graph.nodes)):
            for inner in messages(node, "NodeProto") if needed.intersection(node.output) else ():
                needed.update(inner.input)
                if QUANTISED.search(inner.op_type) and (inner is not node or inner.op_type not in PAIR):
                    yield f"{inner.name or inner.output[0]} ({inner.op_type})"

    def _place(self, site: Site) -> Place:
        graph, weight = self.graph, site.weight
        if weight is None or weight.step is None or weight.values.ndim < 2:
            return Place(site, [], None, [], "")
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
            path=_module_path(site.name),
            input=self._static(restoring, values) or site.dynamic,
            output=self._static(after, values),
            shares_input=bool(before) and self.serves_others(before, [site.node]),
            shares_output=bool(after) and self.serves_others(after, [site.node]),
        )
        if bias:
            stored = graph.constant(bias)
            layer = replace(
                layer, bias=stored.values.flatten(), bias_step=0 if stored.step is None else stored.step.flatten()
            )
        layers = [_part(layer, rows) for rows in torch.arange(len(values)).split(site.parts)] if site.parts else [layer]
        return Place(site, layers, adding, list(filter(None, [before, between, after])), result)

    def _static(self, node: Any, weight: Tensor) -> Quantiser | None:
        return None if node is None else self.graph.quantiser(node, weight.shape)

    def _added_bias(self, site: Site, outputs: int) -> tuple[Any, str]:
        """The Add that follows, and its constant, if that has one value for each output feature."""
        graph, name = self.graph, site.node.output[0]
        for op_type in PAIR:
            name = name if (node := graph.read_by(name, op_type)) is None else node.output[0]
        adding = graph.read_by(name, "Add")
        for bias in filter(graph.is_constant, adding.input if adding else ()):
            shape = graph.constant(bias).values.shape
            trailing = site.weight.values.ndim - 2 if site.weight else 0
            if shape.numel() == outputs and len(shape) > trailing and shape[-1 - trailing] == outputs:
                return adding, bias
        return None, ""

    def restorings(self, rounding: Any) -> list[Any]:
        return list(self.graph.readers.get(rounding.output[0], []))

    def serves_others(self, rounding: Any, in_float: Collection[Any]) -> bool:
        """Whether a quantised operator besides these makes or reads the value that this node rounds."""
        graph, restorings = self.graph, self.restorings(rounding)
        if any(node.op_type != "DequantizeLinear" for node in restorings):
            return True
        maker = graph.maker.get(rounding.input[0])
        if maker is not None and self._follows(maker):
            before = graph.rounding_of(graph.maker[maker.input[0]])
            if before is None or self.serves_others(before, in_float):
                return True
        neighbours = [node for node in (maker, *self._readers(rounding)) if node and not self._follows(node)]
        return any(self._is_quantised(node) and all(node is not kept for kept in in_float) for node in neighbours)

    def with_followers(self, rounding: Any) -> Iterator[Any]:
        """This node, and those after it that are there only because it is."""
        yield rounding
        for reader in filter(self._follows, self._readers(rounding)):
            yield from self.with_followers(self.graph.read_by(reader.output[0], "QuantizeLinear"))

    def _readers(self, rounding: Any) -> list[Any]:
        return [reader for node in self.restorings(rounding) for reader in self.graph.readers.get(node.output[0], [])]

    def _follows(self, node: Any) -> bool:
        return node.op_type in _FOLLOW_THEIR_INPUT and self._is_quantised(node)

    def _is_quantised(self, node: Any) -> bool:
        graph = self.graph
        if node.op_type not in _HAVE_INTEGER_FORMS or not graph.read_by(node.output[0], "QuantizeLinear"):
            return False
        operands = node.input[: 2 if node.op_type.endswith(("Normalization", "Conv", "MatMul", "Gemm")) else 1]
        return node.op_type == "Where" or all(graph.made_by(name, "DequantizeLinear") for name in operands)

    def between(self, rounding: Any, titles: dict[str, str]) -> str:
        """The operators on both sides of a quantiser. A layer's name stands for the Add of its bias too."""
        graph = self.graph
        results = {place.result: place.site.name for place in self.places}
        maker = graph.maker.get(source := rounding.input[0])
        readers = self._readers(rounding)
        before = f"the input {source}" if maker is None else results.get(source) or maker.name or source
        after = [titles.get(node.name, node.name) for node in readers if node.name and node.op_type != "Shape"]
        return " to ".join(filter(None, [titles.get(before, before), ", ".join(after[:3])]))

    def contradictions(self) -> Iterator[Flaw]:
        """Levels that are read with another scale or zero point than they were made with."""
        graph = self.graph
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
                yield Flaw("calibration", self.between(rounding, {}), f"its levels are read with {other}", fix)


def _part(layer: QuantisedLayer, rows: Tensor) -> QuantisedLayer:
    bias = None if layer.bias is None else layer.bias[rows]
    return replace(layer, weight=layer.weight[rows], step=layer.step[rows], bias=bias)


def _module_path(name: str) -> str:
    """PyTorch's TorchScript exporter calls the convolution in `block.0` `/block/block.0/Conv`."""
    scopes = name.split("/")[1:-1]
    return (
        ".".join(
            scope for scope, inner in zip(scopes, [*scopes[1:], ""], strict=True) if not inner.startswith(f"{scope}.")
        )
        if scopes
        else ""
    )
