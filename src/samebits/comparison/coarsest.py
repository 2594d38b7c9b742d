"""Simulate the coarsest honest use of a quantised format on the float model.

That is one scale for each tensor, with the 7 bits that quantisers use against saturation, on the weights, inputs and
outputs of every layer. A 4-bit weight has a scale for each channel.
"""

from functools import partial

import torch
from torch import Tensor, nn

from samebits import trees
from samebits.inputs.call import Call
from samebits.models.weights import HeldModel, Holding
from samebits.quantisation.layers import Quantiser
from samebits.quantisation.tracing import FloatLayer, run_replacing, trace_layers

_SEVEN_BITS = Quantiser(-63, 63, symmetric=True)
_FLOAT8 = Quantiser(-57344, 57344, float8=torch.float8_e5m2)
_WEIGHTS = {"int8": _SEVEN_BITS, "int4": Quantiser(-7, 7, symmetric=True, per_row=True), "fp8": _FLOAT8}
_ACTIVATIONS = {"int8": _SEVEN_BITS, "int4": _SEVEN_BITS, "fp8": _FLOAT8}


def simulate(module: nn.Module, holding: Holding, call: Call, format: str) -> tuple[trees.Leaves, trees.Leaves]:
    """The model's own outputs, and the simulation's. Each run of a stream starts on a new copy."""
    twin = HeldModel(module, holding).module
    layers, output = trace_layers(HeldModel(module, holding).module if call.whole else twin, call)
    own = {path: values.cpu() for path, values in trees.leaves(output).items()}
    if not layers:
        return own, {path: _rounded(values, _WEIGHTS[format]) for path, values in own.items()}
    changes = {layer: partial(_quantised_layer, layer, format) for layer in map(FloatLayer.folded, layers)}
    with torch.no_grad():
        simulated = trees.leaves(run_replacing(twin, call, changes))
    return own, {path: _rounded(values.cpu(), _ACTIVATIONS[format]) for path, values in simulated.items()}


def _quantised_layer(layer: FloatLayer, format: str, x: Tensor) -> Tensor:
    weight = _rounded(layer.weight.flatten(1), _WEIGHTS[format]).view(layer.weight.shape)
    return _rounded(layer.apply(_rounded(x, _ACTIVATIONS[format]), weight, layer.bias), _ACTIVATIONS[format])


def _rounded(values: Tensor, quantiser: Quantiser) -> Tensor:
    """Masks, NaN and the infinities stay as they are, and take no part in the range."""
    if not values.is_floating_point() or not values.numel():
        return values
    if max(map(abs, map(float, values.aminmax()))) < 1e9:
        return quantiser(values.float()).to(values.dtype)
    ordinary = values.abs() < 1e9
    return quantiser(values.where(ordinary, 0).float()).to(values.dtype).where(ordinary, values)
