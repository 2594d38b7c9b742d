"""How far rounding alone moves each element of one call's outputs, estimated one simulated backend at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from samebits import floats
from samebits.inputs.call import Call
from samebits.reference.model import Reference, Truth
from samebits.trees import Leaves

PLAIN_RUNS = 12
TIE_RUNS = 6
ELEMENT_FACTOR = 8.0
"""An element may be off by this many times the furthest that a simulated backend moved it."""
OVERALL_FACTOR = 4.0
"""And a whole output by this many times their root mean square."""
_TIE_GAIN = 8.0
_FEWEST_FOR_OVERALL = 16


@dataclass(frozen=True)
class Excess:
    """The worst of an output's errors, as a multiple of what rounding explains. Above 1, it is not rounding."""

    ratio: float
    path: str
    position: tuple[int, ...] = ()
    overall: float = 0.0
    """The output's root-mean-square error over the simulated backends'."""


class _Spread:
    """The simulated backends' distances from one true output."""

    def __init__(self, truth: Tensor, dtype: torch.dtype) -> None:
        self.truth = floats.real(truth)
        self.rounded = floats.real(truth.to(dtype))
        self.peak, self.squares, self.jump = (torch.zeros(self.truth.shape, dtype=torch.float64) for _ in range(3))
        self.runs, self.exact = 0, not self.truth.is_floating_point()
        self.floor = torch.zeros_like(self.peak)
        if not self.exact:
            limits = torch.finfo(dtype)
            # Any result is rounded once, and a kernel may flush what is below float32's normal range to zero.
            smallest = min(limits.tiny, max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny))
            self.floor = self.truth.nan_to_num(0, 0, 0).abs() * (limits.eps / 4) + smallest

    def add(self, simulated: Tensor, plain: bool) -> None:
        if floats.real(simulated).shape != self.truth.shape:
            return
        # An overflow in a simulation says nothing on the size of rounding.
        moved = floats.distance(simulated, self.truth).nan_to_num_(posinf=0)
        if self.exact:
            self.jump.masked_fill_(moved > 0, torch.inf)
        elif plain:
            self.peak, self.runs = torch.maximum(self.peak, moved), self.runs + 1
            self.squares += (moved / (self.floor + self.truth.nan_to_num(0, 0, 0).abs())) ** 2
        else:
            # Far more than the stronger noise explains: a floor, threshold or choice went the other way.
            # In half precision such a step can be small, but it still moves what plain noise never moved.
            jumped = (moved > 4 * _TIE_GAIN * (self.peak + self.floor)) | (self.peak == 0)
            self.jump = torch.maximum(self.jump, 2 * moved * jumped)

    def excess(self, path: str, observed: Tensor) -> Excess:
        if self.exact:
            error = (floats.real(observed) != self.truth).double()
        else:
            error = floats.distance(observed, self.truth)
            error.masked_fill_(floats.real(observed) == self.rounded, 0)
        error.masked_fill_(error <= self.jump, 0)
        if not error.any():
            return Excess(0.0, path)
        unit = self.peak + self.floor
        scaled = (error / unit).nan_to_num_(nan=0, posinf=torch.inf)
        position = tuple(map(int, torch.unravel_index(scaled.argmax(), scaled.shape))) if scaled.ndim else ()
        ratio, overall = float(scaled.max()) / ELEMENT_FACTOR, 0.0
        if not self.exact:
            size = self.floor + self.truth.nan_to_num(0, 0, 0).abs()
            typical = ((self.squares / max(1, self.runs)).sqrt() * size + self.floor) / unit
            # Clipping keeps this about the bulk of the output. Single elements have their own test above.
            overall = float(scaled.clamp(max=ELEMENT_FACTOR).norm() / typical[error > 0].norm())
            if int((error > 0).sum()) >= _FEWEST_FOR_OVERALL:
                ratio = max(ratio, overall / OVERALL_FACTOR)
        return Excess(ratio, path, position, overall)


class Envelope:
    """More runs can only widen it, so a backend inside it after a few runs needs no more."""

    def __init__(
        self, reference: Reference, call: Call, truth: Truth, seed: int, coarsest: float | None = None
    ) -> None:
        self.reference, self.call, self._seed, self._coarsest = reference, call, seed, coarsest
        self.truth, self.runs = truth, 0
        expected = truth.outputs | truth.effects
        self._spreads = {path: _Spread(values, truth.dtypes[path]) for path, values in expected.items()}

    @property
    def spread(self) -> Leaves:
        """How far the simulated backends so far have moved each element, and at least one rounding."""
        return {path: each.peak + each.floor for path, each in self._spreads.items()}

    def grow(self) -> bool:
        """Add one simulated backend. False once there are no more to add."""
        extra = self.runs - PLAIN_RUNS
        if extra >= TIE_RUNS:
            return False
        # Mirrored pairs of strong noise push a value near a tie to both of its sides.
        seed, gain = (self.runs, 1.0) if extra < 0 else (PLAIN_RUNS + extra // 2, _TIE_GAIN * (-1) ** extra)
        simulated = self.reference.simulate(self.call, self._seed * 64 + seed, gain, self._coarsest)
        for path, spread in self._spreads.items():
            if (values := simulated.get(path, self.truth.initial.get(path))) is not None:
                spread.add(values, plain=extra < 0)
        self.runs += 1
        return True

    def excess(self, observed: Leaves) -> Excess:
        each = (spread.excess(path, observed[path]) for path, spread in self._spreads.items() if path in observed)
        return max(each, key=lambda excess: excess.ratio, default=Excess(0.0, ""))

    def settle(self, observed: Leaves, most_runs: int = PLAIN_RUNS + TIE_RUNS) -> Excess:
        """Grow until the observed values lie inside, or the runs are spent."""
        while (excess := self.excess(observed)).ratio > 1 and self.runs < most_runs and self.grow():
            pass
        return excess
