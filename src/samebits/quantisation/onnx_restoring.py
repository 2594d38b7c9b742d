"""Put a quantised ONNX graph back in float."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from samebits.quantisation.layers import QuantisedLayer
from samebits.quantisation.matching import Match
from samebits.quantisation.onnx_constants import ModelTensors
from samebits.quantisation.onnx_graph import Constant, Edit, make_node
from samebits.quantisation.onnx_layers import PAIR, LayeredGraph, Place


class Restorer:
    def __init__(self, layered: LayeredGraph) -> None:
        self._layered, self._graph = layered, layered.graph

    def some(self, matches: Sequence[Match]) -> Edit:
        """As `nodes_to_exclude` leaves these layers."""
        edit, by_layer = Edit(self._graph), {match.layer: match for match in matches}
        chosen = [place for place in self._layered.places if any(layer in by_layer for layer in place.layers)]
        kept = [place.site.node for place in chosen]
        # A fused node is in float as a whole.
        for place in (place for place in self._layered.places if any(place.site.node is node for node in kept)):
            self._put_in_float(edit, place, by_layer, keeps_add=True)
        for place in chosen:
            for rounding in (each for first in place.rounding for each in self._layered.with_followers(first)):
                bounds = self._bounds(rounding, by_layer)
                if not self._layered.serves_others(rounding, kept):
                    for restoring in self._layered.restorings(rounding):
                        edit.replace(restoring, *_bounded(edit, rounding.input[0], restoring.output[0], *bounds))
                elif rounding.input[0] == place.result and bounds != (-torch.inf, torch.inf):
                    # The quantiser leaves the ReLU or Clip of an excluded layer in the graph.
                    bounded = f"{place.result}/bounded"
                    edit.replace(rounding, *_bounded(edit, place.result, bounded, *bounds), rounding)
                    edit.rewire(rounding, 0, bounded)
        return edit

    def whole(self, matches: Sequence[Match], module: nn.Module) -> tuple[Edit, float]:
        """Without any quantiser, and the relative error that constants with no source in the model may cause."""
        graph, edit, by_layer = self._graph, Edit(self._graph), {match.layer: match for match in matches}
        for place in self._layered.places:
            self._put_in_float(edit, place, by_layer, keeps_add=False)
        tensors, needed, noise = ModelTensors(module), edit.needed(), 0.0
        for node in (node for node in graph.nodes if node.op_type in PAIR and not edit.has_replaced(node)):
            if not graph.is_constant(node.output[0]):
                bounds = self._bounds(node, by_layer) if node.op_type == "QuantizeLinear" else (-torch.inf, torch.inf)
                edit.replace(node, *_bounded(edit, node.input[0], node.output[0], *bounds))
            elif node.op_type == "DequantizeLinear" and node.output[0] in needed:
                constant = graph.constant(node.output[0])
                if (values := tensors.source_of(constant)) is None:
                    values, noise = constant.values, noise + _noise(constant) ** 2
                edit.replace(node, make_node("Identity", [edit.store(values, constant.type)], node.output))
        return edit, 3 * noise**0.5

    def _put_in_float(self, edit: Edit, place: Place, matches: dict[QuantisedLayer, Match], keeps_add: bool) -> None:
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
        by_channel = bias.view(-1, *[1] * (weight.ndim - 2))
        if place.adding is not None:
            if keeps_add:
                return
            slot = next(slot for slot, name in enumerate(place.adding.input) if self._graph.is_constant(name))
            edit.rewire(place.adding, slot, edit.store(by_channel, site.weight.type))
        elif len(site.in_float.input) > site.bias_slot:
            edit.rewire(site.node, site.bias_slot, edit.store(bias, site.weight.type))
        else:
            edit.append(
                site.node, make_node("Add", [f"{output}/product", edit.store(by_channel, site.weight.type)], [output])
            )

    def _bounds(self, rounding: Any, matches: dict[QuantisedLayer, Match]) -> tuple[float, float]:
        """Of the ReLU or Clip that the quantiser left out, since this node's range does its work."""
        quantiser = self._graph.quantiser(rounding, (1, 1))
        assert quantiser.scale is not None
        ends = [(level - quantiser.zero) * quantiser.scale for level in (quantiser.lowest, quantiser.highest)]
        least, most, step = float(ends[0].min()), float(ends[1].max()), float(quantiser.scale.max())
        for place in self._layered.places:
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
    """The relative error that rounding gave it. A single value is exact, and zeros excuse nothing."""
    if constant.step is None or constant.values.numel() == 1 or not constant.values.any():
        return 0.0
    return float(constant.step.double().norm() / 12**0.5 / constant.values.double().norm())
