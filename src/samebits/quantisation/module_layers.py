"""Run a quantised layer as its weights define it, in a copy of the model's own float layer."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from samebits.quantisation.layers import QuantisedLayer

_ROUNDING = 2.0**-9
"""The least error that is put down to rounding, relative to the output. It has room for TF32."""
_ROWS = 64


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
def deviation(layer: QuantisedLayer, source: nn.Module, x: Tensor, output: Tensor) -> tuple[float, float]:
    """How far `output` is from what the layer's weights give for `x`, and how far rounding may take it.

    Both are relative to its size. They are 0 for an input that is not finite, which is another layer's doing.
    """
    precision = max(torch.finfo(tensor.dtype).eps for tensor in (x, output) if tensor.is_floating_point())
    x = x.cpu().float() if x.is_floating_point() else x.cpu()
    if not (x.numel() and x.isfinite().all()):
        return 0.0, 0.0
    x = x if layer.input_scale is None else x * layer.input_scale
    rounded = x if layer.input is None else layer.input(x)
    x, rounded, output = (_some(values, layer) for values in (x, rounded, output))
    unbiased = float_layer(source, layer.weight, None)
    products = unbiased(rounded)
    expected = products if layer.bias is None else products + layer.bias.view(-1, *[1] * (layer.weight.ndim - 2))
    size = (expected.norm() + products.norm()).clamp(min=1e-30) / 2
    allowed = 2 * max(4 * precision, _ROUNDING) * size
    if layer.input is not None:
        # A value between two levels may go either way. What a static range cuts off is no such matter.
        reach = torch.inf if layer.input.scale is None or layer.input.float8 else float(layer.input.scale)
        allowed += 3 * unbiased((x - rounded).clamp(-reach, reach)).norm()
    return float((output.cpu().float() - expected).norm() / size), float(allowed / size)


def _some(values: Tensor, layer: QuantisedLayer) -> Tensor:
    """The same few rows, or images, of a layer's input or output."""
    if layer.kind == "convolution":
        return values[:2] if values.ndim == layer.weight.ndim else values
    rows = values.reshape(-1, values.shape[-1]) if values.is_floating_point() else values.flatten()
    return rows[:: max(1, len(rows) // _ROWS) | 1]
