"""The random numbers of one simulated backend, and how large its roundings are."""

import math
import random
from functools import cache

import torch
from torch import Tensor

from samebits import floats

_STRETCH = 2**20
_HALF_AN_EPSILON = 0.29
"""Standard deviation, in epsilons, of a value moved evenly within half an epsilon either way."""


@cache
def _pool(device: torch.device) -> Tensor:
    """Drawing fresh numbers for every operator would take longer than the operators do."""
    pool = torch.empty(2 * _STRETCH, dtype=torch.float64, device="cpu")
    return pool.uniform_(-math.sqrt(3), math.sqrt(3), generator=torch.Generator().manual_seed(0)).to(device)


class Noise:
    """Noise for one operator whose result has type `dtype`."""

    def __init__(self, source: random.Random, gain: float, dtype: torch.dtype, coarsest: float) -> None:
        self._source, self.gain, self.dtype = source, gain, dtype
        self.stored = _HALF_AN_EPSILON * max(floats.epsilon(dtype), coarsest)
        """Relative error of storing a value, as a standard deviation."""
        self.inner = 2 * floats.epsilon(dtype) if dtype.to_real() == torch.float64 else floats.epsilon(torch.float32)
        """The epsilon that a kernel computes with: float32's, also in half precision.

        In float64 it is doubled, so that the simulation's own rounding does not drown the noise.
        """

    def size(self, epsilons: float) -> float:
        """Relative error of a result that is computed to so many epsilons, and then stored."""
        return math.hypot(self.stored, self.inner * epsilons)

    def draws(self, like: Tensor) -> Tensor:
        """Uniform with standard deviation 1, in the shape of `like`, and read-only. The gain is not applied."""
        pool, count = _pool(like.device), like.numel()
        lengths = [_STRETCH] * (count // _STRETCH) + [count % _STRETCH]
        stretches = [pool.narrow(0, self._source.randrange(_STRETCH), length) for length in lengths]
        return (torch.cat(stretches) if stretches[1:] else stretches[0]).view(like.shape)

    def signs(self, like: Tensor) -> Tensor:
        """1 or -1 for each element. A mirrored run has the opposite ones."""
        return self.draws(like).sign() * math.copysign(1, self.gain)

    def shaken(self, values: Tensor, size: float) -> Tensor:
        """With a relative error of standard deviation `size`. Zeros and infinities stay."""
        return values * self.draws(values).mul(size * self.gain).add_(1)

    def blurred(self, values: Tensor, size: Tensor | float) -> Tensor:
        """With an absolute error of standard deviation `size`, on both parts of a complex value."""
        draws = torch.complex(self.draws(values), self.draws(values)) if values.is_complex() else self.draws(values)
        if isinstance(size, Tensor):
            return torch.addcmul(values, draws, size, value=self.gain)
        return torch.add(values, draws, alpha=size * self.gain)


def typical(values: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    """Root mean square along `axes`, which keep a length of 1. NaN and infinity count as 0."""
    return values.abs().nan_to_num(0, 0, 0).square().mean(axes, keepdim=True).sqrt()
