"""Pair each quantised layer with the float layer that it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from samebits.inputs.call import Call
from samebits.quantisation.layers import QuantisedLayer
from samebits.quantisation.rescaling import Rescaling, find_rescaling
from samebits.quantisation.tracing import FloatLayer, probe, run_replacing

_PROBES = 2048
_ALIKE = 0.3
"""The correlation from which two weights are taken for the same. Unrelated ones have about 0.02."""


@dataclass(frozen=True, eq=False)
class Match:
    layer: QuantisedLayer
    source: FloatLayer
    """With its batch norm folded in, if the quantised layer has."""
    may_rescale: bool = True

    @cached_property
    def _plain_weight(self) -> Tensor:
        weight, scale = self.source.weight.float().cpu(), self.layer.input_scale
        return weight if scale is None else weight / scale

    @cached_property
    def rescaling(self) -> Rescaling | None:
        """The factors that the quantiser moved between this layer and its neighbours, or else wrong scales."""
        found = find_rescaling(self.layer, self._plain_weight, self.source.output_axis) if self.may_rescale else None
        if found is None or self.layer.bias is None or self.source.bias is None:
            return found
        return found.fitting(self.source.bias.float().cpu(), self.layer.bias)

    @property
    def module(self) -> str | None:
        """The model's name for the layer. One that is read from an ONNX file has none of its own."""
        return None if self.source.name.startswith("weights.") else self.source.name or None

    @property
    def title(self) -> str:
        """The quantiser's name for the layer, and the model's where that is another."""
        own = self.layer.name
        return own if self.module in (None, own) else f"{own} ({self.module})"

    @property
    def weight(self) -> Tensor:
        """What belongs in place of `layer.weight` to have the layer in float."""
        return self._plain_weight if self.rescaling is None else self.rescaling.of(self._plain_weight)

    @property
    def bias(self) -> Tensor | None:
        """What belongs in place of `layer.bias`. One that only one side shows may be added elsewhere by the other."""
        if self.layer.bias is None or self.source.bias is None:
            return self.layer.bias
        bias = self.source.bias.float().cpu()
        return bias if self.rescaling is None else bias * self.rescaling.outputs.flatten()

    def exact(self, x: Tensor) -> Tensor:
        """The float layer's output."""
        return self.source.apply(x, self.source.weight, self.source.bias)

    def quantised(self, x: Tensor) -> Tensor:
        """The quantised layer's output on the float layer's input, in the float layer's scaling.

        Where the output's quantiser stands for a ReLU, the two agree only within `source.bounds`.
        """
        layer, rescaling = self.layer, self.rescaling
        x = self.scaled(x) if layer.input is None else layer.input(self.scaled(x))
        both = layer.bias is not None and self.source.bias is not None
        bias = layer.bias if both else self.source.bias
        if rescaling is not None and bias is not None and not both:
            bias = bias * rescaling.outputs.flatten().to(bias)
        like = self.source.weight
        output = self.source.apply(x, layer.weight.to(like), None if bias is None else bias.to(like))
        if layer.output is not None and (layer.bias is None) == (self.source.bias is None):
            output = layer.output(output)
        return output if rescaling is None else output / rescaling.for_outputs(output).to(output)

    def scaled(self, x: Tensor) -> Tensor:
        """The float layer's input as the quantised layer's weight meets it, before any rounding."""
        if self.layer.kind == "embedding":
            return x
        x = x if self.layer.input_scale is None else x * self.layer.input_scale.to(x)
        return x if self.rescaling is None else x / self.rescaling.for_inputs(x).to(x)


@dataclass(frozen=True)
class Matching:
    matches: list[Match]
    """In the quantised model's order."""
    unmatched: list[QuantisedLayer]


def _signature(weight: Tensor) -> Tensor:
    """Ranks, which wrong scales, zero points and rescaling leave much as they were."""
    values = probe(weight, _PROBES).float().cpu().nan_to_num()
    ranks = values.unique(return_inverse=True)[1].float()
    return nn.functional.normalize(ranks - ranks.mean(), dim=0)


def _misfit(layer: QuantisedLayer, source: FloatLayer) -> float:
    return float((probe(layer.weight, _PROBES) - probe(source.weight, _PROBES).cpu()).abs().mean())


def _at_path(path: str, sources: Sequence[FloatLayer]) -> FloatLayer | None:
    """The only layer with the longest name that ends the path, which may start with a wrapper's."""
    ending = [source for source in sources if source.name and f".{path}".endswith(f".{source.name}")]
    longest = [source for source in ending if len(source.name) == max(len(other.name) for other in ending)]
    return longest[0] if len(longest) == 1 else None


def match_layers(layers: Sequence[QuantisedLayer], sources: Sequence[FloatLayer]) -> Matching:
    """By name where the names agree, then by weights, and last where only one layer of that shape is left."""
    forms = {source: (source, source.folded()) if source.norm else (source,) for source in sources}
    signatures = {source: torch.stack([_signature(form.weight) for form in forms[source]]) for source in sources}
    by_shape: dict[tuple[Any, ...], list[FloatLayer]] = {}
    for source in sources:
        by_shape.setdefault((source.kind, *source.weight.shape), []).append(source)
    candidates = {layer: by_shape.get((layer.kind, *layer.weight.shape), []) for layer in layers}
    found: dict[QuantisedLayer, FloatLayer] = {}
    for layer in layers:
        named = [source for source in candidates[layer] if source.name and source.name == layer.name]
        own = _signature(layer.weight)
        likeness = {source: float((signatures[source] @ own).max()) for source in named or candidates[layer]}
        best = max(likeness.values(), default=0.0)
        if named or best > _ALIKE:
            # Small weights, and layers that began as copies of each other, can have the same ranks.
            close = [source for source in likeness if likeness[source] >= best - 0.01]
            taken = set(found.values())
            found[layer] = min(
                close, key=lambda source: (min(_misfit(layer, f) for f in forms[source]), source in taken)
            )
    # A node's path is only trusted where the weights mostly bear it out. Then it shows weights that changed places.
    by_path = {layer: named_so for layer in layers if (named_so := _at_path(layer.path, candidates[layer]))}
    agreeing = sum(found.get(layer) is source for layer, source in by_path.items())
    if agreeing >= 0.6 * len(by_path):
        found |= by_path
    for layer in layers:
        left = [source for source in candidates[layer] if source not in found.values()]
        if layer not in found and len(left) == 1:
            found[layer] = left[0]
    matches = [
        Match(layer, min(forms[found[layer]], key=lambda form: _misfit(layer, form)))
        for layer in layers
        if layer in found
    ]
    return Matching(matches, [layer for layer in layers if layer not in found])


def run_twin(module: nn.Module, call: Call, matches: Sequence[Match]) -> Any:
    """The float model's output with these layers quantised as the artefact has them."""
    with torch.no_grad():
        return run_replacing(module, call, {match.source: match.quantised for match in matches})
