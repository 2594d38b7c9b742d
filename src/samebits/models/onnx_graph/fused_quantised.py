"""The quantised operators of ONNX Runtime's domain, `com.microsoft`, in terms of the standard's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph import leeway
from samebits.models.onnx_graph.fused import attend
from samebits.models.onnx_graph.table import OPERATORS, operator, require

_ACTIVATIONS = {2: torch.float16, 3: torch.bfloat16}
"""What MatMulNBits may round its activations to, by its accuracy_level. Level 4 is int8."""


def _real(steps: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (steps.int() - (0 if zero is None else zero.int())) * scale


def _quantised(values: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    found: Tensor = OPERATORS["QuantizeLinear"](
        values, scale, scale.new_zeros((), dtype=dtype) if zero is None else zero
    )
    return found


def _filled(inputs: tuple[Any, ...], count: int) -> list[Any]:
    """With None for the optional inputs at the end that the node leaves out."""
    return [*inputs, *[None] * (count - len(inputs))]


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, x_scale: Tensor, x_zero: Any, scale: Tensor, zero: Any = None, **settings: Any) -> Tensor:
        values = _real(x, x_scale, x_zero)
        if settings.pop("channels_last", 0):
            return _quantised(function(values.movedim(-1, 1), **settings).movedim(1, -1), scale, zero, x.dtype)
        return _quantised(function(values, **settings), scale, zero, x.dtype)

    return run


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(*inputs: Any) -> Tensor:
        scale, zero = _filled(inputs, 8)[6:]
        return _quantised(function(_real(*inputs[:3]), _real(*inputs[3:6])), scale, zero, inputs[0].dtype)

    return run


_ON_STEPS = {
    "QLinearAdd": _binary(torch.add),
    "QLinearMul": _binary(torch.mul),
    "QLinearSigmoid": _unary(torch.sigmoid),
    "QLinearLeakyRelu": _unary(lambda x, alpha=0.01: functional.leaky_relu(x, alpha)),
    "QLinearGlobalAveragePool": _unary(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True)),
    "QLinearAveragePool": _unary(lambda x, **settings: OPERATORS["AveragePool"](x, **settings)),
}
OPERATORS.update({f"com.microsoft.{name}": function for name, function in _ON_STEPS.items()})
OPERATORS["com.microsoft.QuantizeLinear"] = lambda *inputs, **settings: OPERATORS["QuantizeLinear"](*inputs, **settings)


@operator("com.microsoft.DequantizeLinear")
def _dequantise(*inputs: Any, single: torch.dtype, axis: int = 1) -> Any:
    return OPERATORS["DequantizeLinear"](*inputs, axis=axis, single=single)


@operator("com.microsoft.QLinearSoftmax")
def _softmax(*inputs: Any, axis: int = -1, **settings: int) -> Tensor:
    """Its attribute `opset` is that of the Softmax which it stands for."""
    return _unary(OPERATORS["Softmax"])(*inputs, axis=axis, **settings)


@operator("com.microsoft.QLinearConcat")
def _concat(scale: Tensor, zero: Tensor, *inputs: Any, axis: int) -> Tensor:
    parts = [_real(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantised(torch.cat(parts, axis), scale, zero, zero.dtype)


@operator("com.microsoft.QLinearWhere")
def _where(condition: Tensor, *inputs: Any) -> Tensor:
    return _binary(lambda one, other: torch.where(condition, one, other))(*inputs)


@operator("com.microsoft.MatMulIntegerToFloat")
def _product_to_float(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Tensor:
    require(a_scale.numel() == 1 or a_scale.ndim > 1, "a vector of scales for its activations")
    product: Tensor = OPERATORS["MatMulInteger"](a, b, a_zero, b_zero) * (a_scale * b_scale)
    return product if bias is None else product + bias


@operator("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Any = None, bias: Any = None) -> Tensor:
    steps, scale, zero = OPERATORS["DynamicQuantizeLinear"](a)
    return _product_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def _gemm(*inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _filled(inputs, 9)
    sums = OPERATORS["MatMulInteger"](a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    values: Tensor = (sums if bias is None else sums + bias) * (a_scale * b_scale * alpha)
    return values if scale is None else _quantised(values, scale, zero, a.dtype)


@operator("com.microsoft.QAttention")
def _attention(*inputs: Any, outputs: int, **settings: Any) -> Tensor:
    x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = _filled(inputs, 9)
    require(past is None and outputs == 1, "a KV cache")
    joined = _product_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attend(joined.chunk(3, -1), mask, None, **settings)


@operator("com.microsoft.QEmbedLayerNormalization")
def _embed_and_norm(tokens: Tensor, segments: Tensor | None, *inputs: Any, **settings: float) -> Any:
    parts = zip(inputs[:5], inputs[6:11], inputs[11:16], strict=True)
    tables = [None if steps is None else _real(steps, scale, zero) for steps, scale, zero in parts]
    return OPERATORS["com.microsoft.EmbedLayerNormalization"](tokens, segments, *tables, inputs[5], **settings)[:2]


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The values in each byte of the last axis, from its lowest bits up."""
    require(bits in (2, 4, 8), f"{bits} bits")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed.unsqueeze(-1) >> shifts).bitwise_and(2**bits - 1).flatten(-2)


@operator("com.microsoft.MatMulNBits")
def _product_of_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    require(groups is None and not weight_prepacked, "g_idx or prepacked weights")
    scales = scales.reshape(N, -1)
    if zeros is None:
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    elif not zeros.is_floating_point():
        zeros = unpacked(zeros.reshape(N, -1), bits)[:, : scales.shape[1]]
    steps, zeros = unpacked(packed.reshape(N, -1), bits).to(scales.dtype), zeros.reshape(N, -1)
    weight = ((steps.view(N, -1, block_size) - zeros.unsqueeze(-1)) * scales.unsqueeze(-1)).flatten(1)[:, :K]
    if (granted := leeway.current()) and (accuracy_level == 4 or granted.int8_activations):
        a = leeway.with_int8_error(a, block_size)
    elif accuracy_level in _ACTIVATIONS:
        a = leeway.with_float_error(a, torch.finfo(_ACTIVATIONS[accuracy_level]).eps)
    return functional.linear(a, weight, bias)


@operator("com.microsoft.GatherBlockQuantized")
def _gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    narrow: bool = False,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """A table of bytes packs its values along its last axis. One of a `narrow` type has them one by one."""
    axis, gather_axis = quantize_axis % table.ndim, gather_axis % table.ndim
    require(axis != gather_axis and (narrow or axis == table.ndim - 1), "these axes")
    gather = partial(OPERATORS["Gather"], indices=indices, axis=gather_axis)
    table, scales, zeros = gather(table), gather(scales), None if zeros is None else gather(zeros)
    axis += (indices.ndim - 1) * (axis > gather_axis)
    if not narrow:
        table = unpacked(table, bits)
        zeros = torch.full_like(scales, 2 ** (bits - 1)) if zeros is None else unpacked(zeros, bits)
    found: Tensor = OPERATORS["DequantizeLinear"](table, scales, zeros, axis, block_size, single=scales.dtype)
    return found
