"""The standard's operators between floats and quantised types."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.floats import along
from samebits.models.onnx_graph.leeway import rounded
from samebits.models.onnx_graph.narrow import NARROW, NarrowType
from samebits.models.onnx_graph.reading import DTYPES
from samebits.models.onnx_graph.table import OPERATORS, at_least_single, dtype_of, operator, require
from samebits.torch_private import without_operator_modes


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points for the whole tensor, for each place on an axis, or for each block, shaped to suit `x`."""
    if block_size and values.ndim == x.ndim:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(()) if values.numel() == 1 else along(values, axis, x)


def _saturated(steps: Tensor, zero: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    whole = rounded(steps).to(torch.float32 if limits.bits <= 16 else torch.float64)
    return (whole + zero.int()).clamp(limits.min, limits.max).to(dtype)


def _narrowed(steps: Tensor, zero: Tensor, kind: NarrowType) -> Tensor:
    if kind.mantissa is None:
        return (rounded(steps) + zero).clamp(kind.lowest, kind.highest).to(kind.held_as)
    values = (at_least_single(steps) + zero).clamp(kind.lowest, kind.highest)
    spacing = ((values.frexp().exponent - 1).clamp(min=kind.least_exponent) - kind.mantissa).exp2()
    return rounded(values / spacing) * spacing


@operator("QuantizeLinear")
def _quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """The standard names the precision of the division, which decides the ties."""
    narrow = NARROW.get(output_dtype)
    require(saturate or not (narrow and narrow.mantissa), "saturate=0")
    if zero is None:
        zero = torch.zeros_like(scale, dtype=narrow.held_as if narrow else dtype_of(output_dtype or 2, scale.dtype))
    dividing = DTYPES[precision] if precision else scale.dtype
    with without_operator_modes():
        steps = x.to(dividing) / _spread(scale, x, axis, block_size).to(dividing)
        zero = _spread(zero, x, axis, block_size)
        return _narrowed(steps, zero, narrow) if narrow else _saturated(steps, zero, zero.dtype)


@operator("DynamicQuantizeLinear")
def _quantise_dynamically(x: Tensor) -> list[Tensor]:
    """The range is that of the whole batch, taken in float32 as the standard has it."""
    with without_operator_modes():
        low, high = x.float().amin().clamp(max=0), x.float().amax().clamp(min=0)
        scale = torch.where(high > low, (high - low) / 255, 1)
        zero = (-low / scale).clamp(0, 255).round().to(torch.uint8)
        return [_quantise(x, scale, zero), scale.to(x.dtype), zero]


@operator("DequantizeLinear")
def _dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    *,
    single: torch.dtype,
) -> Tensor:
    exact = x.dtype if x.is_floating_point() else torch.int32
    steps = x.to(exact) if zero is None else x.to(exact) - _spread(zero, x, axis, block_size).to(exact)
    values = steps.to(scale.dtype) * _spread(scale, x, axis, block_size)
    return values.to(dtype_of(output_dtype, single)) if output_dtype else values


def _exact_sums(function: Callable[..., Tensor], *operands: tuple[Tensor, Any], **settings: Any) -> Tensor:
    """A product of integers less their zero points. float64 holds its sums exactly."""
    with without_operator_modes():
        centred = [values.double() - (0 if zero is None else zero.double()) for values, zero in operands]
        return function(*centred, **settings).round().int()


def _for_rows(values: Tensor | None, like: Tensor, axis: int = -2) -> Tensor | None:
    return _spread(values, like, axis) if values is not None and values.ndim == 1 else values


@operator("MatMulInteger")
def _integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _exact_sums(torch.matmul, (a, _for_rows(a_zero, a)), (b, b_zero))


@operator("ConvInteger")
def _integer_conv(x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **settings: Any) -> Tensor:
    require(x_zero is None or x_zero.numel() == 1)
    return _exact_sums(OPERATORS["Conv"], (x, x_zero), (w, _for_rows(w_zero, w, 0)), **settings)


@operator("QLinearMatMul")
def _quantised_product(*inputs: Any) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = _for_rows(a_scale.double(), a) * b_scale / _for_rows(scale, a)
    return _saturated(_integer_product(a, b, a_zero, b_zero) * factor, zero, zero.dtype)


@operator("QLinearConv")
def _quantised_conv(*inputs: Any, **settings: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = _integer_conv(x, w, x_zero, w_zero, **settings) + (along(bias[0], 1, x) if bias else 0)
    return _saturated(sums * (x_scale * _spread(w_scale, x, 1) / scale), zero, zero.dtype)
