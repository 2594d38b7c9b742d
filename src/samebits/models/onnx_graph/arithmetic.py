"""Elementwise operators, reductions and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.reading import DTYPES
from samebits.models.onnx_graph.table import OPERATORS, numbers, operator, require


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With a signature that takes no attribute."""
    return lambda *inputs: function(*inputs)


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Greater IsNaN Less Log MatMul Mul Neg"
)
_SAME_NAME += " Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
OPERATORS |= {name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()}
OPERATORS |= {name: _plain(getattr(torch, f"logical_{name.lower()}")) for name in ("And", "Not", "Or", "Xor")}
OPERATORS |= {name: _plain(getattr(functional, name.lower())) for name in ("HardSwish", "Mish", "Softsign")}
OPERATORS |= {
    "Equal": _plain(torch.eq),
    "GreaterOrEqual": _plain(torch.ge),
    "LessOrEqual": _plain(torch.le),
    "Max": _folded(torch.maximum),
    "Min": _folded(torch.minimum),
    "Sum": _folded(torch.add),
    "Mean": lambda *inputs: functools.reduce(torch.add, inputs) / len(inputs),
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "LeakyRelu": lambda x, alpha=0.009999999776482582: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Selu": lambda x, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875: (
        gamma * functional.elu(x, alpha)
    ),
    "Softplus": lambda x: functional.softplus(x, threshold=40),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.20000000298023224, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
}


@operator("Cast")
def _cast(x: Tensor, *, to: int, single: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    require(to in DTYPES)
    return x.to(single if DTYPES[to] == torch.float32 else DTYPES[to])


@operator("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@operator("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.mT if transA else a, b.mT if transB else b
    return torch.addmm(a.new_zeros(()) if c is None else c, a, b, alpha=alpha, beta=beta)


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).view(x.shape)

    return run


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    """`function` keeps the axes that it reduces."""

    def run(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        require(x.numel() and x.ndim and (numbers(axes) or not noop_with_empty_axes))
        along = numbers(axes) or list(range(x.ndim))
        reduced = function(x, along).to(x.dtype)
        return reduced if keepdims else reduced.squeeze(along)

    return run


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    require(x.is_floating_point())
    return x.mean(axes, True)


def _arg(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        found = function(x.flip(axis) if select_last_index else x, axis, bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return run


OPERATORS |= {
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(torch.log_softmax),
    "ReduceSum": _reduction(lambda x, axes: x.sum(axes, True)),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(lambda x, axes: x.amax(axes, True)),
    "ReduceMin": _reduction(lambda x, axes: x.amin(axes, True)),
    "ReduceProd": _reduction(lambda x, axes: functools.reduce(lambda left, axis: left.prod(axis, True), axes, x)),
    "ReduceL1": _reduction(lambda x, axes: x.abs().sum(axes, True)),
    "ReduceL2": _reduction(lambda x, axes: x.square().sum(axes, True).sqrt()),
    "ReduceSumSquare": _reduction(lambda x, axes: x.square().sum(axes, True)),
    "ReduceLogSum": _reduction(lambda x, axes: x.sum(axes, True).log()),
    "ReduceLogSumExp": _reduction(lambda x, axes: x.logsumexp(axes, True)),
    "ArgMax": _arg(torch.argmax),
    "ArgMin": _arg(torch.argmin),
}


@operator("CumSum")
def _cumsum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    require(not (exclusive or reverse))
    return x.cumsum(int(axis), dtype=x.dtype)


@operator("TopK")
def _top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Of equal values, ONNX takes the first."""
    return [each.narrow(axis, 0, int(k)) for each in x.sort(dim=axis, descending=bool(largest), stable=True)]


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    require(values.ndim <= 1)
    return values.reshape(()) if values.numel() == 1 else values.view(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


@operator("QuantizeLinear")
def _quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, saturate: int = 1) -> Tensor:
    zero = torch.zeros((), dtype=torch.uint8) if zero is None else zero
    limits, steps = torch.iinfo(zero.dtype), (x / _along(scale, axis, x)).round() + _along(zero, axis, x).int()
    return steps.clamp(limits.min, limits.max).to(zero.dtype)


@operator("DequantizeLinear")
def _dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    return (x.int() - (0 if zero is None else _along(zero, axis, x).int())).to(scale.dtype) * _along(scale, axis, x)


@operator("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    return start + torch.arange(count, device=start.device).to(start.dtype) * delta
