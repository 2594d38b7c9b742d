"""How far rounding alone moves one call's outputs, estimated one simulated backend at a time."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from samebits import floats
from samebits.inputs.call import Call
from samebits.reference import lists, modes, signs
from samebits.reference.limits import TIE_GAIN
from samebits.reference.model import NoReference, Reference, Truth
from samebits.reference.novelty import Unexplained
from samebits.reference.spread import Excess, Spread
from samebits.trees import Leaves

PLAIN_RUNS = 12
TIE_RUNS = 6
_USUAL_RUNS = PLAIN_RUNS + TIE_RUNS
_LOOKS = (_USUAL_RUNS, 50, 146, 402)
"""The numbers of runs after which discrete outcomes are judged. The last two are only for cheap models."""
_CHEAP_WORK = 3e10
_WORK_PER_OUTPUT = 3000
"""What judging one element of an output costs, in the reference's multiply-adds."""
_KEPT_BYTES = 2**25
"""Simulated outputs are kept up to this size, and beyond it computed again when they are needed."""


def _noise(run: int) -> tuple[int, float]:
    """A run's seed and gain. Mirrored pairs of strong noise push a value near a tie to both of its sides."""
    if run < PLAIN_RUNS:
        return run, 1.0
    if run < _USUAL_RUNS:
        return PLAIN_RUNS + (run - PLAIN_RUNS) // 2, TIE_GAIN * (-1) ** run
    return (run - run % 2, TIE_GAIN / 2 * (-1) ** run) if run // 2 % 2 else (run, 1.0)


class Envelope:
    """More runs can only widen it, so a backend inside it after a few runs needs no more."""

    def __init__(
        self, reference: Reference, call: Call, truth: Truth, seed: int, coarsest: float | None = None
    ) -> None:
        self.reference, self.call, self._seed, self._coarsest = reference, call, seed, coarsest
        self.truth, self.runs = truth, 0
        epsilon = max(floats.epsilon(reference.working), reference.coarsest, coarsest or 0.0)
        self.spreads = {
            path: Spread(values, truth.dtypes[path], epsilon, truth.events.chooses)
            for path, values in (truth.outputs | truth.effects).items()
        }
        self._kept: list[Leaves] = []
        self._size = sum(spread.rounded.nbytes for spread in self.spreads.values())

    @property
    def spread(self) -> Leaves:
        """How far the simulated backends so far have moved each element, and at least one rounding."""
        return {path: spread.peak + spread.floor for path, spread in self.spreads.items()}

    def coarser(self, epsilon: float) -> "Envelope":
        """The same call on simulated backends whose kernels round to this epsilon inside."""
        return Envelope(self.reference, self.call, self.truth, self._seed, epsilon)

    def grow(self, most_runs: int = _USUAL_RUNS) -> bool:
        """Add one simulated backend. False once there are no more to add."""
        if self.runs >= most_runs:
            return False
        simulated = self.simulated(self.runs)
        for path, values in simulated.items():
            self.spreads[path].add(values, plain=self.runs < PLAIN_RUNS)
        self.runs += 1
        if self.runs * self._size <= _KEPT_BYTES:
            self._kept.append(simulated)
        return True

    def simulated(self, run: int) -> Leaves:
        """The outputs and side effects of one simulated backend, which are the same each time."""
        if run < len(self._kept):
            return self._kept[run]
        seed, gain = _noise(run)
        try:
            found = self.truth.initial | self.reference.simulate(
                self.call, self._seed * 64 + seed, gain, self._coarsest
            )
        except NoReference:
            # Noise can take a model where it cannot go on, such as a matrix that is no longer positive definite.
            if run < PLAIN_RUNS:
                raise
            found = {}
        return {path: found[path] for path in self.spreads if path in found}

    def excess(self, observed: Leaves) -> Excess:
        """By the size of the errors alone."""
        found = (
            spread.excess(path, observed[path])
            if observed[path].shape == spread.shape
            else _beyond(Unexplained(path, kind="shape", final=True))
            for path, spread in self.spreads.items()
            if path in observed
        )
        return max(found, key=lambda excess: excess.ratio, default=Excess(0.0, ""))

    def stepped(self, observed: Leaves) -> Leaves:
        """For each output with a discrete outcome other than float64's, the elements: all, if its shape differs."""
        found = {
            path: spread.stepped(observed[path]) if observed[path].shape == spread.shape else torch.tensor(True)
            for path, spread in self.spreads.items()
            if path in observed
        }
        return {path: mask for path, mask in found.items() if mask.any()}

    def settle(self, observed: Leaves, most_runs: int = _LOOKS[-1]) -> Excess:
        """Grow until the observed values lie inside, or the runs are spent."""
        while (excess := self.excess(observed)).ratio > 1 and self.grow(min(most_runs, _USUAL_RUNS)):
            pass
        chooses = self.truth.events.chooses
        if most_runs < _USUAL_RUNS or (excess.ratio > 1 and not chooses) or not self.stepped(observed):
            return excess
        work = self.reference.last_work + _WORK_PER_OUTPUT * sum(values.numel() for values in observed.values())
        affordable = max(_LOOKS[1], _CHEAP_WORK / max(1, work))
        looks = [runs for runs in _LOOKS if runs <= min(most_runs, affordable)]
        for runs in looks:
            while self.grow(runs):
                pass
            last = self.runs >= looks[-1]
            excess = self._judge_outcomes(observed, last)
            hopeless = excess.unexplained is None or excess.unexplained.final
            if excess.ratio <= 1 or last or (hopeless and runs >= looks[:3][-1]) or (hopeless and not self._varies()):
                break
        return excess

    def _varies(self) -> bool:
        return any(spread.varying_axes or spread.moving.any() for spread in self.spreads.values())

    def _judge_outcomes(self, observed: Leaves, last: bool) -> Excess:
        """Lists are judged as lists, and what is left element by element."""
        spreads = {path: spread for path, spread in self.spreads.items() if path in observed}
        left = dict(observed)
        ranked = lists.ranked(spreads, observed, self.truth.events.rankings, self.call.samples)
        for group in (*([found] for found in lists.of_varying_length(spreads)), *ranked):
            if unexplained := lists.examine(group, spreads, observed, self._plain_first, last):
                return _beyond(unexplained)
            for path in group[0].axes:
                left[path] = _with_true_lines(left[path], spreads[path], [found.line for found in group])
        for path, spread in spreads.items():
            # An output that changes along several axes is no list, and must be one that a simulation gave.
            simulated = (run[path] for run, _ in self._plain_first() if path in run)
            if len(spread.varying_axes) > 1 and any(_alike(values, left[path], spread) for values in simulated):
                del left[path]
        if (excess := self.excess(left)).ratio > 1:
            return excess
        for path, mask in self.stepped(left).items():
            spread, values = spreads[path], floats.real(left[path])
            radius, outputs = spread.radius(values), partial(self._runs_of, path)
            new = modes.unseen(values, mask.flatten().nonzero()[:, 0], radius, outputs)
            place = int(new[0]) if len(new) else None
            if len(new) and last:
                moving = (spread.moving | mask).flatten().nonzero()[:, 0]
                place = modes.first_unexplained(values, spread.truth, new, moving, radius, outputs, self.runs)
            if place is not None:
                return _beyond(Unexplained(path, spread.position(place)))
        if self.truth.events.arbitrary_signs and (
            split := signs.first_split(spreads, observed, map(self.simulated, range(self.runs)))
        ):
            return _beyond(split)
        return excess

    def _plain_first(self) -> Iterator[tuple[Leaves, float]]:
        for run in sorted(range(self.runs), key=lambda run: abs(_noise(run)[1])):
            yield self.simulated(run), _noise(run)[1]

    def _runs_of(self, path: str) -> Iterator[tuple[Tensor, bool]]:
        for outputs, gain in self._plain_first():
            if path in outputs and outputs[path].shape == self.spreads[path].shape:
                yield floats.real(outputs[path]), gain == 1


def _beyond(unexplained: Unexplained) -> Excess:
    return Excess(math.inf, unexplained.path, unexplained.position, unexplained=unexplained)


def _with_true_lines(observed: Tensor, spread: Spread, lines: list[tuple[int, ...]]) -> Tensor:
    """The output, with the lists that have passed replaced by the true ones."""
    whole = torch.view_as_complex(spread.rounded) if observed.is_complex() else spread.rounded
    if lines == [()]:
        return whole
    mended = observed.to(torch.promote_types(observed.dtype, whole.dtype), copy=True)
    for line in lines:
        mended[line] = whole[line]
    return mended


def _alike(simulated: Tensor, observed: Tensor, spread: Spread) -> bool:
    if simulated.shape != observed.shape:
        return False
    return bool((floats.distance(simulated, observed) <= spread.radius(floats.real(simulated))).all())
