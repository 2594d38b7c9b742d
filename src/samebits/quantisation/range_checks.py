"""Judge a static activation quantiser on the values that the float model gives it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from samebits.quantisation.flaws import Flaw, in_calibration
from samebits.quantisation.layers import Quantiser
from samebits.quantisation.matching import Match

_TOO_NARROW = (0.2, 0.05), (0.05, 0.1), (0.02, 0.25)
"""A share of values cut off, and the relative error from which that is a mistake."""
_MASK = 1e30
_JUDGED = 2**15
"""About how many values of a tensor."""


@dataclass(frozen=True, eq=False)
class Activation:
    where: str
    quantiser: Quantiser
    values: Tensor
    has_fixed_range: bool = False
    """As a softmax's output has, which no calibration sets."""


def around_layers(matches: Sequence[Match]) -> Iterator[Activation]:
    """The inputs and outputs of the layers, from the trace."""
    for match in matches:
        layer, source = match.layer, match.source
        sharing = [other for other in matches if other.source.key == source.key]
        for x in source.inputs[sharing.index(match) :: len(sharing)][:1]:
            if layer.input is not None and layer.input.is_static:
                yield Activation(f"the input of {match.title}", layer.input, match.scaled(x))
            is_same_value = (layer.bias is None) == (source.bias is None) and match.rescaling is None
            if layer.output is not None and layer.output.is_static and is_same_value:
                yield Activation(f"the output of {match.title}", layer.output, match.exact(x).clamp(*source.bounds))


def judge_range(activation: Activation) -> Flaw | None:
    values = activation.values.float().cpu().nan_to_num()
    flaw, is_masked = _judge(activation, values), values.abs() > _MASK
    if not is_masked.any():
        return flaw
    if flaw or _judge(activation, values.masked_fill(is_masked, 0)):
        fix = "Keep the operators from the attention mask to the softmax in float."
        return Flaw("calibration", activation.where, "no range holds both a mask's huge values and the others", fix)
    return None


def _judge(activation: Activation, values: Tensor) -> Flaw | None:
    quantiser = activation.quantiser
    if quantiser.scale is None or not values.numel():
        return None
    least, most = float(values.min()), float(values.max())
    if quantiser.scale.numel() == 1:
        quantiser = replace(quantiser, scale=quantiser.scale.reshape(()), zero=torch.as_tensor(quantiser.zero).mean())
        values = values.flatten()
        if len(values) > _JUDGED:
            values = values[torch.randint(len(values), (_JUDGED,), generator=torch.Generator().manual_seed(0))]
    assert quantiser.scale is not None
    scale = quantiser.scale.double().abs()
    bottom, top = ((level - quantiser.zero) * scale for level in (quantiser.lowest, quantiser.highest))
    error = float((quantiser(values).double() - values).norm() / values.double().norm().clamp(min=1e-30))
    clipped = float(((values < bottom - scale) | (values > top + scale)).double().mean())
    ranges = f"its range is {float(bottom.min()):.3g} to {float(top.max()):.3g}, "
    ranges += f"and these inputs give it {least:.3g} to {most:.3g}"
    # Percentile and entropy calibration cut off a few values, however large, and few values tell little.
    is_few = values.numel() < 256
    # ONNX Runtime sets a float8 range by the values' spread, which cuts off more.
    limits = [(0.2, 0.3)] if is_few or quantiser.float8 else _TOO_NARROW
    if any(clipped > share and error > size for share, size in limits):
        return in_calibration(activation.where, f"{ranges}, so {clipped:.0%} of the values are cut off")
    spare = float(torch.maximum(top, -bottom).max()) / max(most, -least, 1e-30)
    if not error <= 0.02 and not spare <= (32 if is_few else 8) and not activation.has_fixed_range:
        return in_calibration(activation.where, f"{ranges}, so rounding changes them by {error:.0%}")
    return None
