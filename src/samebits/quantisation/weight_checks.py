"""Judge one layer's weight and bias against the float layer's, in units of the format's own step."""

import torch
from torch import Tensor

from samebits.quantisation.flaws import Flaw, in_weights
from samebits.quantisation.matching import Match
from samebits.quantisation.rescaling import ROUNDED

_ROUNDING = 12**-0.5
"""The root mean square error of rounding to nearest, in steps."""
_LEAST_LEVEL = {"int8": 12, "int4": 1.5, "fp8": 3}
"""A layer's largest weight takes far more steps than this, even with a reduced range."""
_MOST_CLIPPED = 0.25
"""Of the weight's norm."""


def judge_layer(match: Match) -> Flaw | None:
    if found := _wrong_weight(match):
        return in_weights(match.title, found)
    return in_weights(match.title, found, "bias and its scale") if (found := _wrong_bias(match)) else None


def _rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def _wrong_weight(match: Match) -> str | None:
    layer, source = match.layer, match.weight
    if not layer.weight.isfinite().all():
        return "its weights hold NaN or infinity"
    step = layer.step.clamp(min=1e-30)
    if (reach := float((source / step).abs_().max())) < _LEAST_LEVEL[layer.format] and source.any():
        return f"its scales are so large that no weight is more than {reach:.2g} steps from zero"
    error = (layer.weight - source).div_(step)
    if float(error.abs().max()) <= ROUNDED:
        return None
    rows = len(source)
    weight, source, step, error = (
        part.expand_as(source).reshape(rows, -1) for part in (layer.weight, source, step, error)
    )
    groups = _groups(step)
    clipped = ((weight == _over(groups, weight, "amax")) & (error < 0) & (source > 0)) | (
        (weight == _over(groups, weight, "amin")) & (error > 0) & (source < 0)
    )
    if layer.format == "int4":
        # Symmetric levels run from -8 to 7, and a scale may be negative, so groups of equal steps can end apart.
        clipped |= ((weight / step).abs().round() == 7) & (error * source < 0) & (error.abs() < 3)
    clipped &= error.abs() > ROUNDED
    if (lost := float((weight - source)[clipped].norm() / source.norm())) > _MOST_CLIPPED:
        return f"its range cuts off {lost:.0%} of its weights' norm"
    # A channel that a batch norm has all but switched off may be stored as zeros.
    error = error.masked_fill(clipped | ((weight - source).abs() < 1e-6 * _rms(source)), 0).clamp(-1e6, 1e6)
    size, worst = _rms(error), error.abs().amax(1)
    far = f"{size:.2g} steps from the model's, where rounding gives {_ROUNDING:.2g}"
    if size > 1.15 * _ROUNDING and _rms(_unexplained(error, (source / step).clamp(-1e6, 1e6), groups)) < size / 1.15:
        offset = float(error.mean())
        if abs(offset) > size / 2:
            return f"its weights are {offset:+.2g} steps from the model's on average, as a wrong zero point makes them"
        return f"its weights are {far}, as wrong scales or zero points for its groups make them"
    by_row = error.square().mean(1).sqrt()
    stray = worst > 0.9 if worst.median() <= ROUNDED else by_row > max(2, 4 * float(by_row.median()))
    if stray.any():
        count, furthest = int(stray.sum()), float(worst.max())
        return f"{count:,} of its {rows:,} rows have weights up to {furthest:.2g} steps from the model's"
    # GPTQ and its like move weights further than rounding does, so that the errors cancel in the output.
    excess = _output_size(match, (error * step).view_as(layer.weight)) / max(_output_noise(match), 1e-30)
    return f"its weights are {far}" if excess > min(4, max(1.75, 0.8 * size / _ROUNDING)) else None


def _groups(step: Tensor) -> Tensor:
    """A number for each run of equal steps in a row. A format whose steps vary by weight has one for each row."""
    starts = torch.ones_like(step, dtype=torch.bool)
    starts[:, 1:] = step[:, 1:] != step[:, :-1]
    if starts.float().mean() > 1 / 8:
        starts[:, 1:] = False
    return starts.flatten().cumsum(0).view_as(step) - 1


def _over(groups: Tensor, values: Tensor, reduction: str) -> Tensor:
    """Each value's group's mean, amax or amin."""
    each = values.new_zeros(int(groups[-1, -1]) + 1)
    return each.scatter_reduce_(0, groups.flatten(), values.flatten(), reduction, include_self=False)[groups]


def _unexplained(error: Tensor, levels: Tensor, groups: Tensor) -> Tensor:
    """What another scale and zero point for each group would leave of the error, less what they gain by chance."""
    kept = 1 - 2 * (int(groups[-1, -1]) + 1) / error.numel()
    if kept < 0.5:
        return error
    left, levels = (values - _over(groups, values, "mean") for values in (error, levels))
    slope = (_over(groups, left * levels, "mean") / _over(groups, levels.square(), "mean")).nan_to_num(0, 0, 0)
    return (left - slope * levels).div(kept**0.5)


def _inputs(match: Match) -> list[Tensor]:
    return [match.scaled(x) for x in match.source.inputs[:4]]


def _output_size(match: Match, weight: Tensor) -> float:
    source = match.source
    return _rms(torch.cat([source.apply(x, weight.to(source.weight), None).flatten() for x in _inputs(match)]))


def _output_noise(match: Match) -> float:
    """What rounding each weight to nearest adds to the layer's output."""
    source = match.source
    variance = (match.layer.step * _ROUNDING).square().expand_as(match.layer.weight).contiguous().to(source.weight)
    squares = (x if source.kind == "embedding" else x.square() for x in _inputs(match))
    return float(torch.cat([source.apply(x, variance, None).flatten() for x in squares]).mean().clamp(min=0).sqrt())


def _wrong_bias(match: Match) -> str | None:
    layer, expected = match.layer, match.bias
    if layer.bias is None or expected is None:
        return None
    beyond = ((layer.bias - expected).abs() - ROUNDED * layer.bias_step - 5e-3 * expected.abs()).clamp(min=0)
    if (size := _rms(beyond)) <= 1e-4 * _rms(expected):
        return None
    if not layer.bias.any():
        return "its bias is zero, and the model's is not"
    # Bias correction moves it by the mean error of the layer's output, and of the layers before it.
    allowed = max(3 * _output_noise(match), 0.02 * _output_size(match, layer.weight))
    return None if size <= allowed else f"its bias is {size / max(_rms(expected), 1e-30):.0%} off the model's"
