"""The rounding of sums, running sums, matrix products and convolutions.

Each addition errs in proportion to the sum so far, which may be far larger than the terms or the result. The same
error arises if each term carries the relative errors of all later additions, so the terms are scaled by a random walk.
"""

import math
from typing import Any

import torch
from torch import Tensor

from samebits import floats
from samebits.reference.noise import Noise, typical
from samebits.reference.widening import Operation, is_float

_ADDITION = 0.18
"""Standard deviation of one addition's relative error, in epsilons."""
_LANES = {4: 0.05, 16: 0.03}
"""A vectorised kernel keeps one sum in each lane. By their number: a lane's error, in epsilons per root of a term."""
_SMALL_FILTER = 9
_FEWEST_TO_DRIFT = 256


def product(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """A matrix product or convolution, with or without a bias."""
    first = int(operation.name.startswith(("add", "badd")))
    data, weight = values[first : first + 2]
    if not operation.floats or not data.numel() or not weight.numel():
        return operation.run(values)
    convolves = operation.name == "convolution"
    bias = values[2] if convolves else values[0] if first and operation.argument("beta") else None
    terms = _filters(operation, weight)[0, 0].numel() if convolves else data.shape[-1]
    if _sums_exactly(data, weight, bias, terms) and not operation.kwargs:
        return operation.run(values)
    values = list(values)
    if convolves:
        result = _convolution(operation, values, terms, noise)
        bias = None if bias is None else bias.view(-1, *[1] * (data.ndim - 2))
    else:
        values[first] = _as_summed(data, -1, terms, noise)
        (result,) = operation.run(values)
    size = noise.size(0.3 + 0.07 * math.sqrt(terms))
    if (drift := _stagnation(data, terms)) > 1 and (drift := min(drift, _stagnation(weight, terms))) > 1:
        size += noise.inner * drift
    result = noise.shaken(result, size)
    if bias is None:
        return [result]
    # A bias that cancels the products leaves the rounding of both.
    return [noise.blurred(result, bias.abs().nan_to_num_(0, 0) * (size * abs(operation.argument("beta") or 1)))]


def total(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """`sum`, `nansum` or `mean`, along any axes."""
    data = torch.atleast_1d(values[0])
    axes = sorted(axis % data.ndim for axis in operation.argument("dim") or range(data.ndim))
    last = list(range(data.ndim - len(axes), data.ndim))
    moved = data.movedim(axes, last)
    rows = moved.flatten(last[0])
    terms = rows.shape[-1]
    summed = _as_summed(rows, -1, terms, noise).view(moved.shape).movedim(last, axes)
    (result,) = operation.run([summed.reshape(values[0].shape), *values[1:]])
    result = noise.shaken(result, noise.size(0.85 + 0.15 * math.sqrt(terms)) + noise.inner * _stagnation(data, terms))
    if terms >= _FEWEST_TO_DRIFT and not rows.is_complex():
        drift = _drift(rows, noise).abs().amax(-1).view(result.shape)
        result = noise.blurred(result, drift / terms if operation.name == "mean" else drift)
    return [result]


def running_total(operation: Operation, values: list[Any], noise: Noise) -> list[Any]:
    """`cumsum`. Each result inherits the errors of those before it."""
    (exact,) = operation.run([noise.shaken(values[0], noise.size(0.85)), *values[1:]])
    axis = operation.argument("dim")
    rows, sums = (torch.atleast_1d(tensor).movedim(axis, -1) for tensor in (values[0], exact))
    errors = noise.blurred(torch.zeros_like(sums), sums.abs().nan_to_num(0, 0) * (0.3 * noise.inner)).cumsum(-1)
    if not rows.is_complex():
        # A kernel that adds in blocks drifts otherwise, and need not return to zero where one line does.
        drift = _drift(rows, noise)
        for course in (drift, drift.abs().cummax(-1).values):
            errors.addcmul_(course, noise.draws(course[..., :1]), value=noise.gain)
    result = noise.shaken(sums, noise.size(0.85 + 0.1 * math.log2(rows.shape[-1]))) + errors
    return [torch.empty_like(exact).copy_(result.movedim(-1, axis).reshape(exact.shape))]


def are_counts(values: Any) -> bool:
    """Whether these are whole numbers, small enough for every sum of them to be exact in float32."""
    return not is_float(values) or (_are_whole(values) and float(values.abs().sum()) < 2**24)


def _are_whole(values: Tensor) -> bool:
    if values.is_complex() or (values.numel() and float(values[(0,) * values.ndim]) % 1):
        return False
    return bool((values == values.round()).all())


def _sums_exactly(data: Tensor, weight: Tensor, bias: Tensor | None, terms: int) -> bool:
    if not all(_are_whole(operand) for operand in (data, weight, bias) if operand is not None):
        return False
    largest = terms * data.abs().max() * weight.abs().max() + (0 if bias is None else bias.abs().max())
    return bool(largest < 2**24)


def _walk(like: Tensor, axis: int, terms: int, noise: Noise, stores: float = 1) -> Tensor:
    """For each place along `axis`, the relative error of all later additions. The axis stands for `terms` of them.

    `stores` is how often the sum so far is stored, which matters in half precision: a kernel may split a long sum.
    """
    variance = terms * (_ADDITION * noise.inner) ** 2 + stores * noise.stored**2
    steps = noise.draws(like).cumsum(axis)
    return (steps.narrow(axis, -1, 1) - steps).mul_(math.sqrt(variance / like.shape[axis]) * noise.gain)


def _as_summed(data: Tensor, axis: int, terms: int, noise: Noise) -> Tensor:
    """`data`, changed so that its exact sums along `axis` err as sums of `terms` terms do."""
    length, root = data.shape[axis], math.sqrt(terms)
    alone = math.hypot(0.7 * noise.stored, noise.inner * (0.3 + 0.05 * root))
    if length == 1:
        return noise.shaken(data, math.hypot(alone, 0.7 * noise.stored))
    factors = _walk(data, axis, terms, noise).add_(noise.draws(data), alpha=alone * noise.gain)
    few, many = (noise.draws(data.new_empty(count)) * size for count, size in _LANES.items())
    lanes = (many.view(-1, len(few)) + few).mul_(root * noise.inner * noise.gain).add_(1)
    return data * factors.add_(
        floats.along(lanes.expand(length // len(many) + 1, -1, -1).flatten()[:length], axis, data)
    )


def as_gathered(data: Tensor, terms: float, noise: Noise) -> Tensor:
    """`data`, changed for a pool or scatter that adds `terms` of its elements, whether neighbours or far apart."""
    for axis, length in enumerate(data.shape):
        for reach in {min(int(terms), length) // 2, length // 2} - {0}:
            steps = noise.draws(data.new_empty(length + reach)).cumsum(0)
            size = _ADDITION * noise.inner * math.sqrt(terms / (4 * reach))
            data = data * floats.along(1 + (steps[reach:] - steps[:-reach]) * (size * noise.gain), axis, data)
    return data


def _filters(operation: Operation, weight: Tensor) -> Tensor:
    """A convolution's weight as (groups, outputs, inputs, *taps)."""
    grouped = weight.unflatten(0, (operation.argument("groups"), -1))
    return grouped.transpose(1, 2) if operation.argument("transposed") else grouped  # type: ignore[no-any-return]


def _convolution(operation: Operation, values: list[Any], terms: int, noise: Noise) -> Tensor:
    """Noise on the data walks along channels. Where the taps matter, a second convolution walks along those too."""
    data, weight, _, *options = values
    summed = _as_summed(data.unflatten(1, (operation.argument("groups"), -1)), 2, terms, noise).flatten(1, 2)
    result: Tensor = operation.run([summed, *values[1:]])[0]
    taps, stores = math.prod(weight.shape[2:]), 1.0
    if operation.argument("transposed"):
        # Each tap's contribution is added to the stored result.
        stores = max(1, taps / math.prod(operation.argument("stride")) / 2)
    if taps == 1 or (taps <= _SMALL_FILTER and stores == 1 and not _builds_up(_filters(operation, weight))):
        return result
    errors = weight.clone()
    filters = _filters(operation, errors)
    # Kernels take either the channels or the taps in their outer loop.
    taps_first = filters.movedim(2, -1)
    walk = _walk(taps_first.flatten(2), -1, terms, noise, stores).view(taps_first.shape).movedim(-1, 2)
    if filters.shape[2] > 1:
        walk += _walk(filters.flatten(2), -1, terms, noise, stores=0).view(filters.shape)
    filters.mul_(walk)
    # Every position shares the weight, but rounds on its own.
    error = operation.run([data, errors, None, *options])[0].nan_to_num_(0, 0, 0)
    return result.addcmul_(error, noise.draws(error).sign())


def _builds_up(filters: Tensor) -> bool:
    """Whether some filter's sum over its first channels is far larger than weights of random sign would give."""
    so_far = filters.flatten(3).sum(-1).cumsum(-1)
    return bool((typical(so_far, -1)[..., 0] > 3 * filters.flatten(2).norm(dim=-1)).any())


def _drift(rows: Tensor, noise: Noise) -> Tensor:
    """The error so far of adding each row's terms in one line.

    Each term is in effect rounded to the spacing of the sum. Terms that repeat all round the same way.
    """
    rows = rows.nan_to_num(0, 0, 0)
    powers_of_two = (floats.bits(rows.cumsum(-1)) & 0x7FF0000000000000).view(torch.float64)
    spacing = powers_of_two.mul_(noise.inner)
    return (rows / spacing).round_().mul_(spacing).sub_(rows).nan_to_num_(0, 0, 0).cumsum(-1)


def _stagnation(terms: Tensor, length: float) -> float:
    """In epsilons, the error of a sum of nearly equal terms. They all round the same way, so it grows as the length."""
    if length < 64 or not terms.is_floating_point():
        return 0.0
    mean = float(terms.mean())
    # `std` is several times slower.
    spread = float((terms - mean).norm()) / math.sqrt(max(1, terms.numel() - 1))
    grid = floats.epsilon(torch.float32) * length * abs(mean)
    return length / 16 * min(1.0, grid / spread) ** 2 if spread > 0 else length / 16
