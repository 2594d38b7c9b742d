"""Elementwise operators, reductions and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.reading import DTYPES, TEXT, to_array
from samebits.models.onnx_graph.table import (
    OPERATORS,
    at_least_single,
    dtype_of,
    first_extreme,
    lowest,
    numbers,
    operator,
    require,
    running_error,
    with_error,
)


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With a signature that takes no attribute."""
    return lambda *inputs: function(*inputs)


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Greater IsNaN Less Log MatMul Mul Neg"
)
_SAME_NAME += " Expm1 Log1p Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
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
    "ThresholdedRelu": lambda x, alpha=1.0: x.where(x > alpha, 0),
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))
    ),
    "LogCumSumExp": lambda x, axis=-1: at_least_single(x).logcumsumexp(axis).to(x.dtype),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Selu": lambda x, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875: (
        gamma * functional.elu(x, alpha)
    ),
    "Softplus": lambda x: functional.softplus(x, threshold=40),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.20000000298023224, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "CastLike": lambda x, like, saturate=1, round_mode="up": x.to(like.dtype),
    "BitCast": lambda x, *, to: x.view(DTYPES[to]),
}


@operator("Cast")
def _cast(x: Any, *, to: int, single: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Any:
    if isinstance(x, np.ndarray):
        require(to == TEXT, "text")
        return x
    return x.to(dtype_of(to, single))


@operator("PRelu")
def _prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    require(opset >= 7 or slope.numel() == 1)
    return torch.where(x < 0, x * slope, x)


@operator("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@operator("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    require(a.is_floating_point() or not (alpha % 1 or beta % 1), "fractions of integers")
    shape, rows = (*a.shape[:-1], b.shape[1]), math.prod(a.shape[:-1])
    c = a.new_zeros(()) if c is None else c if a.ndim == 2 else c.expand(shape).reshape(rows, b.shape[1])
    return torch.addmm(c, a.reshape(rows, len(b)), b, alpha=alpha, beta=beta).view(shape)


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(at_least_single(x), -1 if axis is None else axis).to(x.dtype)
        return function(at_least_single(x).flatten(1 if axis is None else axis), -1).to(x.dtype).view(x.shape)

    return run


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    logs = x.log_softmax(axis)
    if x.dtype != torch.float64:
        return logs
    # No wider run resolves a probability next to 1, so its logarithm is taken from the sum of the others.
    certain = logs > -1e-3
    others = logs.exp().masked_fill(certain, 0).sum(axis, True)
    return with_error((-others).log1p().where(certain, logs), torch.finfo(x.dtype).eps * 0.7)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, first_extreme(x, axis), 1) if x.numel() else x


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    """`function` keeps the axes that it reduces."""

    def run(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = numbers(axes) or ([] if noop_with_empty_axes else list(range(x.ndim)))
        if not chosen:
            return function(at_least_single(x)[None], [0])[0].to(x.dtype)
        reduced = function(at_least_single(x), chosen).to(x.dtype)
        return reduced if keepdims else reduced.squeeze(chosen)

    return run


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, True)
    return x.sum(axes, True).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _largest(x: Tensor, axes: list[int]) -> Tensor:
    return x.amax(axes, True) if x.numel() else torch.full_like(x.sum(axes, True), lowest(x.dtype), dtype=x.dtype)


def _smallest(x: Tensor, axes: list[int]) -> Tensor:
    if x.numel():
        return x.amin(axes, True)
    return -_largest(x, axes) if x.is_floating_point() else ~_largest(x, axes)


def _arg(largest: bool) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        found = first_extreme(x.flip(axis) if select_last_index else x, axis, largest)
        found = found if keepdims else found.squeeze(axis)
        return x.shape[axis] - 1 - found if select_last_index else found

    return run


def _running(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
        terms = (x.flip(int(axis)) if reverse else x).movedim(int(axis), -1)
        terms = functional.pad(terms, (1, 0), value=neutral)[..., :-1] if exclusive else terms
        totals = function(terms, -1, dtype=x.dtype).movedim(-1, int(axis))
        return totals.flip(int(axis)) if reverse else totals

    return run


OPERATORS |= {
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(_log_softmax),
    "Hardmax": _softmax(_hardmax),
    "CumSum": _running(torch.cumsum, 0),
    "CumProd": _running(torch.cumprod, 1),
    "ReduceSum": _reduction(lambda x, axes: x.sum(axes, True)),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(_largest),
    "ReduceMin": _reduction(_smallest),
    "ReduceProd": _reduction(lambda x, axes: functools.reduce(lambda left, axis: left.prod(axis, True), axes, x)),
    "ReduceL1": _reduction(lambda x, axes: x.abs().sum(axes, True)),
    "ReduceL2": _reduction(lambda x, axes: x.square().sum(axes, True).sqrt()),
    "ReduceSumSquare": _reduction(lambda x, axes: x.square().sum(axes, True)),
    "ReduceLogSum": _reduction(lambda x, axes: x.sum(axes, True).log()),
    "ReduceLogSumExp": _reduction(lambda x, axes: x.logsumexp(axes, True)),
    "ArgMax": _arg(largest=True),
    "ArgMin": _arg(largest=False),
}


@operator("TopK")
def _top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Of equal values, ONNX takes the first."""
    return [part.narrow(axis, 0, int(k)) for part in x.sort(dim=axis, descending=bool(largest), stable=True)]


@operator("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, single: torch.dtype, stash_type: int = 1) -> Tensor:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    dtype = single if start.dtype == torch.float32 else start.dtype
    first, step = (at_least_single(value.to(dtype)).reshape(()) for value in (start, delta))
    values = first + torch.arange(count, device=start.device).to(first.dtype) * step
    if values.is_floating_point() and count:
        # A runtime may add the step again and again.
        terms = np.array([first.item(), *[step.item()] * (count - 1)], to_array(first).dtype)
        values = with_error(values, np.maximum.accumulate(abs(running_error(terms))))
    return values.to(dtype)
