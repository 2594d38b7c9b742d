"""Elementary functions from float64 +, -, * and /, each rounded on its own. The order of operations is the definition.

They take float64 tensors, and Numba compiles the same text for scalars. None divides by a constant, which CUDA
turns into a multiplication.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from samebits.defences.arithmetic import PRODUCT_FLOOR

Number = Any
Formula = Callable[[Number], Number]

LARGEST_ANGLE = 2.0**29
_EXP = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
_SINE = tuple(1 / (power * (power + 1)) for power in range(14, 0, -2))
_LOG = tuple(2 / power for power in range(13, 0, -2))
# A minimax fit of atanh(erf(x)) / x as a polynomial in (x / 4)², on [0, 4.3]. It gives erf to 1.6e-8.
_ERF = (
    8.576724792, -27.886669451, 34.281117631, -18.142957521, 0.52474925398,
    4.6609381691, -2.4467378949, -0.052630048955, 1.6443514925, 1.1283791839,
)  # fmt: skip
# The high part has 24 bits, so that its multiples are exact.
_PI_HIGH, _PI_LOW = 3.1415927410125732, -8.742278000372485e-08


def choose(condition: Any, first: Number, second: Number) -> Number:
    return torch.where(condition, first, second)


def nearest(x: Number) -> Number:
    return torch.round(x)


def exponent(power_of_two: Number) -> Number:
    """Any library's logarithm is close enough to round to the same integer."""
    return torch.round(torch.log(power_of_two) * 1.4426950408889634)


def sqrt(x: Number) -> Number:
    """Rounded to float32. The root of a float32 is 4 float64 ULP or more from a tie, which hides a library's error."""
    return torch.sqrt(x).float().double()


def ceiling(x: Number) -> Number:
    """The smallest power of two that is at least x > 0, or NaN if x is not finite (Rump, Ogita and Oishi, 2008)."""
    large = x * 2.0**53
    power = (large + x) - large
    return choose(power == 0, x, power)


def row_scale(largest: Number) -> Number:
    return ceiling(choose(largest < PRODUCT_FLOOR, PRODUCT_FLOOR, largest))


def clamp(x: Number, limit: float) -> Number:
    return choose(x > limit, limit, choose(x < -limit, -limit, x))


def polynomial(x: Number, coefficients: tuple[float, ...]) -> Number:
    total = x * coefficients[0] + coefficients[1]
    for place in range(2, len(coefficients)):
        total = total * x + coefficients[place]
    return total


def exp(x: Number) -> Number:
    power = polynomial(clamp(x, 112.0) * 2.0**-10, _EXP)
    for _ in range(10):
        power = power * power
    return power


def expm1(x: Number) -> Number:
    return choose(abs(x) < 2.0**-14, x * (x * 0.5 + 1), exp(x) - 1)


def log(x: Number) -> Number:
    power = ceiling(x * 0.75)
    ratio = (x - power) / (x + power)
    value = exponent(power) * 0.6931471805599453 + ratio * polynomial(ratio * ratio, _LOG)
    return choose(x == 0, -math.inf, choose(x == math.inf, x, choose(x < 0, math.nan, value)))


def log1p(x: Number) -> Number:
    return choose(abs(x) < 2.0**-14, x * (1 - x * 0.5), log(x + 1))


def log2(x: Number) -> Number:
    return log(x) * 1.4426950408889634


def log10(x: Number) -> Number:
    return log(x) * 0.4342944819032518


def rsqrt(x: Number) -> Number:
    return 1 / abs(sqrt(x))


def sigmoid(x: Number) -> Number:
    return 1 / (exp(-x) + 1)


def tanh(x: Number) -> Number:
    rise = expm1(x * 2)
    return rise / (rise + 2)


def _atanh_erf(x: Number) -> Number:
    inside = clamp(x, 4.25)
    return x * polynomial(inside * inside * 0.0625, _ERF)


def erf(x: Number) -> Number:
    return tanh(_atanh_erf(x))


def _gated(x: Number, gate: Number) -> Number:
    return choose(gate < -112.0, 0.0, x / (exp(-gate) + 1))


def silu(x: Number) -> Number:
    return _gated(x, x)


def gelu(x: Number) -> Number:
    return _gated(x, _atanh_erf(x * 0.7071067811865476) * 2)


def gelu_tanh(x: Number) -> Number:
    return _gated(x, x * (x * x * 0.044715 + 1) * 1.5957691216057308)


def softplus(x: Number) -> Number:
    return choose(x > 0, x, 0.0) + log1p(exp(-abs(x)))


def mish(x: Number) -> Number:
    return choose(x < -112.0, 0.0, x * tanh(softplus(x)))


def _sine(x: Number, shift: float) -> Number:
    """sin(x + shift·π). Past 2^29 the reduction is no longer exact, and the result is NaN."""
    turns = nearest(x * 0.3183098861837907 + shift)
    rest = (x - (turns - shift) * _PI_HIGH) - (turns - shift) * _PI_LOW
    square = rest * rest
    total = 1 - square * _SINE[0]
    for place in range(1, len(_SINE)):
        total = 1 - square * _SINE[place] * total
    value = choose(nearest(turns * 0.5) * 2 == turns, rest, -rest) * total
    return choose(abs(x) <= LARGEST_ANGLE, value, math.nan)


def sin(x: Number) -> Number:
    return _sine(x, 0.0)


def cos(x: Number) -> Number:
    return _sine(x, 0.5)


def canonical(x: Number) -> Number:
    """One zero and one NaN, since processors disagree on their signs."""
    return choose(x == 0, 0.0, choose(x != x, math.nan, x))
