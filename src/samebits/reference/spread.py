"""How far the simulated backends moved each element of one output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from samebits import floats
from samebits.reference.limits import ELEMENT_FACTOR, FEWEST_FOR_OVERALL, OVERALL_FACTOR, TIE_GAIN
from samebits.reference.novelty import Unexplained


@dataclass(frozen=True)
class Excess:
    """The worst of an output's errors, as a multiple of what rounding explains. Above 1, it is not rounding."""

    ratio: float
    path: str
    position: tuple[int, ...] = ()
    overall: float = 0.0
    """The output's root-mean-square error over the simulated backends'."""
    unexplained: Unexplained | None = None
    """Set if what is wrong is a discrete outcome, whose `ratio` is infinite."""


def step_size(values: Tensor, epsilon: float) -> Tensor:
    """For each element, a difference so large that it is more likely a step than rounding: half its digits."""
    size = values.double().nan_to_num(0, 0, 0).abs_()
    return (size + (size.median() if size.numel() else 0)).mul_(epsilon**0.5 / 2)


class Spread:
    def __init__(self, truth: Tensor, dtype: torch.dtype, coarsest: float, chooses: bool) -> None:
        """`coarsest` is the epsilon of the arithmetic behind the output. `chooses` says that the model has steps."""
        self.shape, self.truth = truth.shape, floats.real(truth)
        self.rounded = floats.real(truth.to(dtype))
        self.peak, self.squares, self.jump = (torch.zeros(self.truth.shape, dtype=torch.float64) for _ in range(3))
        self.runs, self.exact, self._chooses = 0, not self.truth.is_floating_point(), chooses
        self.shapes: list[torch.Size] = []
        self.varying_axes: set[int] = set()
        """The axes whose length some simulation changed."""
        self.floor, self.epsilon = torch.zeros_like(self.peak), 0.0
        if not self.exact:
            limits = torch.finfo(dtype)
            # Any result is rounded once, and a kernel may flush what is below float32's normal range to zero.
            smallest = min(limits.tiny, max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny))
            self.floor = self.truth.nan_to_num(0, 0, 0).abs() * (limits.eps / 4) + smallest
            self.epsilon = max(limits.eps, coarsest)

    def add(self, simulated: Tensor, plain: bool) -> None:
        self.shapes.append(simulated.shape)
        if simulated.shape != self.shape:
            self.varying_axes |= changed_axes(simulated.shape, self.shape)
            return
        if self.exact:
            self.jump.masked_fill_(floats.real(simulated) != self.truth, torch.inf)
            return
        # An overflow in a simulation says nothing on the size of rounding.
        moved = floats.distance(simulated, self.truth).nan_to_num_(posinf=0)
        if plain:
            self.peak, self.runs = torch.maximum(self.peak, moved), self.runs + 1
            self.squares += (moved / self._size) ** 2
        else:
            # Far more than the stronger noise explains: a floor, threshold or choice went the other way.
            # In half precision such a step can be small, but it still moves what plain noise never moved.
            jumped = (moved > 4 * TIE_GAIN * (self.peak + self.floor)) | (self.peak == 0)
            self.jump = torch.maximum(self.jump, 2 * moved * jumped)
            if self._chooses:
                # A step may be only a few roundings high.
                self.jump = self.jump.maximum((moved + self.peak) * (moved > TIE_GAIN * (self.peak + self.floor)))

    @property
    def _size(self) -> Tensor:
        return self.floor + self.truth.nan_to_num(0, 0, 0).abs()

    @property
    def typical(self) -> Tensor:
        """The root mean square of each element's moves."""
        return (self.squares / max(1, self.runs)).sqrt() * self._size + self.floor

    @property
    def moving(self) -> Tensor:
        """The elements that some simulation made jump."""
        radius = self.radius(self.truth)
        return (self.jump > radius) | ((self.peak > radius) & self._chooses)

    def radius(self, values: Tensor) -> Tensor:
        """How near two values must be to count as one outcome."""
        return step_size(values, self.epsilon)

    def error(self, observed: Tensor) -> Tensor:
        if self.exact:
            return (floats.real(observed) != self.truth).double()
        return floats.distance(observed, self.truth).masked_fill_(floats.real(observed) == self.rounded, 0)

    def stepped(self, observed: Tensor) -> Tensor:
        """The elements that have another outcome than in float64, if they are right at all."""
        error = self.error(observed)
        beyond = error > ELEMENT_FACTOR * (self.peak + self.floor)
        if self._chooses and not self.exact:
            # Plain noise breaks ties too, and such a jump must not pass for the size of rounding.
            beyond |= error > self.radius(self.truth).maximum(ELEMENT_FACTOR * self.floor)
        return beyond

    def excess(self, path: str, observed: Tensor) -> Excess:
        """Elements no further off than a simulation jumped count as right here."""
        error = self.error(observed)
        error.masked_fill_(error <= self.jump, 0)
        if not error.any():
            return Excess(0.0, path)
        unit = self.peak + self.floor
        scaled = (error / unit).nan_to_num_(nan=0, posinf=torch.inf)
        ratio, overall = float(scaled.max()) / ELEMENT_FACTOR, 0.0
        if not self.exact:
            # Clipping keeps this about the bulk of the output. Single elements have their own test above.
            overall = float(scaled.clamp(max=ELEMENT_FACTOR).norm() / (self.typical / unit)[error > 0].norm())
            if int((error > 0).sum()) >= FEWEST_FOR_OVERALL:
                ratio = max(ratio, overall / OVERALL_FACTOR)
        return Excess(ratio, path, self.position(int(scaled.argmax())), overall)

    def position(self, place: int) -> tuple[int, ...]:
        return tuple(map(int, torch.unravel_index(torch.tensor(place), self.truth.shape))) if self.truth.ndim else ()


def changed_axes(first: torch.Size, second: torch.Size) -> set[int]:
    if len(first) != len(second):
        return set(range(max(len(first), len(second)) + 1))
    return {axis for axis, (one, other) in enumerate(zip(first, second, strict=True)) if one != other}
