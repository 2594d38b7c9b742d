"""Arithmetic and functions of single elements. Half precision is computed in float32 and rounded back."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits import torch_private
from samebits.defences.arithmetic import formulas, kernels
from samebits.defences.arithmetic.operators.table import RULES, divided, floating, floating_dtype, rule
from samebits.errors import NotExact

Operand = Tensor | float


def _is_plain(value: Operand) -> bool:
    return value.dtype == torch.float32 if isinstance(value, Tensor) else isinstance(value, int | float)


def _rounded_once(function: Callable[[Any, Any], Any], first: Operand, second: Operand) -> Tensor:
    dtype = floating_dtype(torch.result_type(first, second))
    wide = torch.promote_types(dtype, torch.float32)
    device = next((each.device for each in (first, second) if isinstance(each, Tensor) and not each.is_cpu), "cpu")
    operands = (
        each.to(device, wide) if isinstance(each, Tensor) else torch.full((), each, dtype=wide, device=device)
        for each in (first, second)
    )
    return function(*operands).to(dtype)  # type: ignore[no-any-return]


@rule("mul", "multiply", "rmul")
def mul(input: Operand, other: Operand) -> Any:
    return input * other if _is_plain(input) and _is_plain(other) else _rounded_once(operator.mul, input, other)


@rule("add", "radd")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Any:
    other = other if alpha == 1 else mul(other, alpha)
    return input + other if _is_plain(input) and _is_plain(other) else _rounded_once(operator.add, input, other)


@rule("sub", "subtract")
def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    return _rounded_once(operator.sub, input, other if alpha == 1 else mul(other, alpha))


@rule("div", "divide", "true_divide", "truediv")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    # The sign of a zero differs between processors, and would become the sign of an infinity.
    quotient = _rounded_once(lambda top, bottom: top / torch.where(bottom == 0, 0.0, bottom), input, other)
    return quotient if rounding_mode is None else getattr(quotient, rounding_mode)()


@rule()
def sqrt(input: Tensor) -> Tensor:
    return _mapped(formulas.sqrt, input)


@rule()
def pow(input: Operand, exponent: Operand) -> Tensor:
    if isinstance(input, Tensor) and not isinstance(exponent, Tensor):
        if abs(exponent) == 0.5:
            return _mapped(formulas.sqrt if exponent > 0 else formulas.rsqrt, input)
        if exponent in (1, 2, 3, 4, -1, -2):
            power = functools.reduce(mul, [input] * int(abs(exponent)))
            return div(1, power) if exponent < 0 else power.clone() if exponent == 1 else power
    return _rounded_once(_power, input, exponent)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype == torch.float64:
        raise NotExact("it has float32's precision at most, and got torch.float64")
    base, exponent = base.double(), exponent.double()
    size = formulas.exp(formulas.log(base.abs()) * exponent)
    signed = torch.where(exponent == exponent.round(), torch.where(exponent % 2 == 1, -size, size), math.nan)
    return torch.where((exponent == 0) | (base == 1), 1.0, torch.where(base < 0, signed, size)).float()


def _mapped(formula: formulas.Formula, input: Tensor) -> Tensor:
    input = floating(input)
    return kernels.apply(formula, input).to(input.dtype)


def _periodic(formula: formulas.Formula, input: Tensor) -> Tensor:
    """Version 1 gives NaN for an angle that it cannot reduce, and so does an exported graph, which cannot raise."""
    if kernels.chosen.get().version > 1 and not torch_private.is_exporting():
        angles = floating(input).abs()
        if ((angles > formulas.LARGEST_ANGLE) & (angles < math.inf)).any():
            raise NotExact(f"it covers angles up to {formulas.LARGEST_ANGLE:,.0f}")
    return _mapped(formula, input)


@rule()
def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    return _mapped({"none": formulas.gelu, "tanh": formulas.gelu_tanh}[approximate], input)


@rule()
def softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = mul(input, beta)
    return torch.where(scaled > threshold, input, div(_mapped(formulas.softplus, scaled), beta))


@rule()
def elu(input: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return mul(torch.where(input > 0, input, mul(_mapped(formulas.expm1, mul(input, input_scale)), alpha)), scale)


@rule()
def hardsigmoid(input: Tensor) -> Tensor:
    return divided((input.float() + 3).clamp(0, 6), 6).to(input.dtype)


@rule()
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.view(-1, *[1] * (input.ndim - 2))
    return torch.where(input > 0, input, mul(input, slopes)).reshape(input.shape)


@rule()
def glu(input: Tensor, dim: int = -1) -> Any:
    values, gates = input.chunk(2, dim)
    return mul(values, _mapped(formulas.sigmoid, gates))


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise NotExact("it is random, even after model.eval()")
    return input


def _steps(start: float, step: float, count: int, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    places = torch.arange(count, device=where.get("device")).double()
    if not (dtype is None or dtype.is_floating_point):
        raise NotExact(f"it steps in real floating-point numbers, not in {dtype}")
    return (places * step + start).to(dtype or torch.get_default_dtype())


@rule()
def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    return _steps(start, step, math.ceil((end - start) / step), **options)


@rule()
def linspace(start: float, end: float, steps: int, **options: Any) -> Tensor:
    return _steps(start, (end - start) / max(1, steps - 1), steps, **options)


for _name in "exp expm1 log log1p log2 log10 rsqrt sigmoid tanh erf silu mish".split():  # noqa: SIM905
    RULES[_name] = functools.partial(_mapped, getattr(formulas, _name))
RULES.update(
    sin=functools.partial(_periodic, formulas.sin),
    cos=functools.partial(_periodic, formulas.cos),
    rsub=lambda input, other, alpha=1: sub(other, input, alpha=alpha),
    rdiv=lambda input, other: div(other, input),
    rtruediv=lambda input, other: div(other, input),
    rpow=lambda input, other: pow(other, input),
    floor_divide=lambda input, other: div(input, other, rounding_mode="floor"),
    reciprocal=lambda input: div(1, input),
    square=lambda input: mul(input, input),
    addcmul=lambda input, tensor1, tensor2, value=1: add(input, mul(tensor1, tensor2), alpha=value),
    lerp=lambda input, end, weight: add(input, mul(sub(end, input), weight)),
    outer=lambda input, vec2: mul(input[:, None], vec2),
    leaky_relu=lambda input, negative_slope=0.01: torch.where(input > 0, input, mul(input, negative_slope)),
    log_sigmoid=lambda input: -_mapped(formulas.softplus, -input),
    hardswish=lambda input: mul(input, hardsigmoid(input)),
    selu=lambda input: elu(input, 1.6732632423543772, 1.0507009873554805),
    celu=lambda input, alpha=1.0: elu(input, alpha, 1, 1 / alpha),
)
