"""Whether a quantised backend's output still follows the input, with the float model's gain and sign.

Each element's mean over the samples is taken out first, so that a constant earns nothing from a large bias.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from samebits import floats
from samebits.tasks.task import MASKED

_VALUES_KEPT = 2**14
"""Of each sample. A larger output is followed on its leading corner."""
_CLASSES = 17
"""Integers are told apart by their remainder, and a prime shares no factor with a stride."""
_FOLLOWS = {"float": 0.5, "integer": 0.2}
"""The least correlation with the float model's output. Near ties cost integers more."""
_INDEPENDENT = 8
"""The most independent values that one sample is taken to hold."""
_FEWEST_SAMPLES = 3
_Z = 2.58


def counted(expected: Tensor, got: Tensor) -> Tensor:
    """The elements that are neither NaN or infinite, nor padding or a mask that both have alike."""
    filler = (expected == got) & ((expected == 0) | (expected.abs() >= MASKED))
    return expected.isfinite() & got.isfinite() & ~filler


class Following:
    """Running sums for one output."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None
        self._kind, self._samples = "float", 0

    def add(self, expected: Tensor, got: Tensor) -> None:
        """Both are (samples, ...), and their other axes may change length from call to call."""
        if expected.is_floating_point() or expected.is_complex():
            old, new = (_corner(floats.real(values)).double() for values in (expected, got))
            kept = counted(old, new)
        else:
            self._kind = "integer"
            old, new = (
                functional.one_hot(_corner(side).long() % _CLASSES, _CLASSES).double() for side in (expected, got)
            )
            kept = torch.ones_like(old, dtype=torch.bool)
        old, new = old.where(kept, 0), new.where(kept, 0)
        sums = torch.stack([term.sum(0) for term in (kept.double(), old, new, old * old, old * new, new * new)])
        if self._sums is not None and self._sums.ndim != sums.ndim:
            return
        if self._sums is not None:
            shape = torch.Size(map(max, sums.shape, self._sums.shape))
            sums = _grown(sums, shape) + _grown(self._sums, shape)
        self._sums, self._samples = sums, self._samples + len(old)

    def judge(self, gain_allowed: float) -> str | bool | None:
        """What is wrong, or True if it follows, False if that is in doubt, and None if the samples show nothing.

        `gain_allowed` is the logarithm of the gain that the format alone may give an output without any noise.
        """
        if self._sums is None or self._samples < _FEWEST_SAMPLES:
            return None
        count, old, new, old_squares, products, new_squares = self._sums.reshape(6, -1)
        per = 1 / count.clamp(min=1)
        spread = old_squares - old * old * per
        # Less than this is the float model's own rounding.
        varies = spread > 1e-11 * old_squares
        independent = min(float((count - 1)[varies].sum()), _INDEPENDENT * (self._samples - 1))
        if independent < 3:
            return None
        signal, shared = float(spread[varies].sum()), float((products - old * new * per)[varies].sum())
        moved = float((new_squares - new * new * per)[varies].sum())
        if moved <= 1e-13 * float(new_squares[varies].sum()):
            # A few answers may all be one class by chance.
            is_sure = self._kind == "float" or signal > 8
            return "no longer follows the input: it is the same for every sample" if is_sure else False
        correlation = max(-1 + 1e-15, min(1 - 1e-15, shared / math.sqrt(signal * moved)))
        reach = _Z / math.sqrt(independent - 2)
        low, high = (math.tanh(math.atanh(correlation) + sign * reach) for sign in (-1, 1))
        least, gain, noise = _FOLLOWS[self._kind], math.sqrt(moved / signal), math.sqrt(1 - correlation**2)
        if high < -least and self._kind == "float":
            return f"has the wrong sign: it moves {shared / signal:.2g} times as far as the model's"
        if high < least:
            return f"no longer follows the input: its correlation with the model's is {correlation:z.2f}"
        if correlation < least or low < least / 2:
            return False
        # Noise blurs a gain. Less of it lies in the values as they are, so a gain that they share is surer.
        whole = math.sqrt(new_squares.sum() / old_squares.sum())
        whole_noise = math.sqrt(max(0.0, 1 - float(products.sum() ** 2 / (old_squares.sum() * new_squares.sum()))))
        shared_gain = sorted([0.0, math.log(gain), math.log(whole)])[1]
        excess = max(abs(math.log(gain)) - noise * (1 + reach), abs(shared_gain) - whole_noise * (1 + reach))
        if self._kind == "float" and excess > gain_allowed:
            return f"has the wrong gain: it moves {gain:.3g} times as far as the model's"
        return True


def _corner(values: Tensor) -> Tensor:
    sizes = list(values.shape[1:])
    while math.prod(sizes) > _VALUES_KEPT:
        sizes[sizes.index(max(sizes))] //= 2
    return values[(slice(None), *map(slice, sizes))]


def _grown(values: Tensor, shape: torch.Size) -> Tensor:
    grown = values.new_zeros(shape)
    grown[tuple(map(slice, values.shape))] = values
    return grown
