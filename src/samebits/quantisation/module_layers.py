"""Run a quantised layer as its weights define it, in a copy of the model's own float layer."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from samebits.quantisation.layers import QuantisedLayer

_ROUNDING = 2.0**-9
"""The least error that is put down to rounding, relative to the output. It has room for TF32."""


def as_stored(source: nn.Module, weight: Tensor) -> Tensor:
    """Between PyTorch's layout and this layer's: GPT-2's `Conv1D` stores its weight transposed."""
    return weight.T if type(source).__name__ == "Conv1D" else weight


def float_layer(source: Any, weight: Tensor, bias: Tensor | None) -> Any:
    """A copy of `source` with this weight, in PyTorch's layout, and this bias."""
    layer = copy.deepcopy(source, {id(source.weight): nn.Parameter(as_stored(source, weight), False)})
    if hasattr(layer, "bias"):
        layer.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias.to(weight), False)
    return layer.to(weight.device, weight.dtype)


@torch.no_grad()
def excess(layer: QuantisedLayer, source: nn.Module, x: Tensor, output: Tensor) -> float:
    """How far `output` lies from what the layer's weights give for `x`, where 1 is the most that rounding explains."""
    defined = float_layer(source, layer.weight, layer.bias)
    precision = max(torch.finfo(tensor.dtype).eps for tensor in (x, output) if tensor.is_floating_point())
    x, output = x.cpu().float() if x.is_floating_point() else x.cpu(), output.cpu().float()
    x = x if layer.input_scale is None else x * layer.input_scale
    rounded = x if layer.input is None else layer.input(x)
    expected, unbiased = defined(rounded), float_layer(source, layer.weight, None)
    allowed = max(4 * precision, _ROUNDING) * (expected.norm() + unbiased(rounded).norm())
    if layer.input is not None:
        # A value between two levels may go either way. What a static range cuts off is no such matter.
        error = (
            (x - rounded) if layer.input.scale is None else (x - rounded).clamp(-layer.input.scale, layer.input.scale)
        )
        allowed += 3 * unbiased(error).norm()
    return float(((output - expected).norm() / allowed.clamp(min=torch.finfo().tiny)).nan_to_num(torch.inf))
