"""Errors that hide under each sample's rounding in half precision, but point the same way in all of them.

Rounding scatters, so its mean over samples shrinks. What an honest backend keeps of it comes from weights that were
rounded once, and that part is measured, by rounding them another way in float64.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.results import Fault
from samebits.inputs.call import Call
from samebits.reference.envelope import Envelope
from samebits.reference.model import NoReference, Reference

_FEWEST_SAMPLES = 8
_STANDARD_ERRORS = 6.0
_OFFSET_FLOOR = 0.6
"""An offset counts from this many times a simulated backend's error on one sample."""
_GAIN_FLOOR = 1.0
"""A gain counts from this many epsilons: two constants, each rounded as badly as it can be."""
_WEIGHTS_FACTOR = 4.0
_REWEIGHTED_RUNS = 4
_KEPT_SAMPLES, _KEPT_ELEMENTS = 32, 2**23
_REMEMBERED_SAMPLES = 2**16


def _by_channel(values: Tensor) -> Tensor:
    """As (samples, positions, channels). Images have their channels second, and anything else has them last."""
    values = values.movedim(1, -1) if values.ndim > 3 else values
    return values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)


@dataclass
class _Residuals:
    """Sums over samples of one output's errors."""

    count: int = 0
    offsets: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    offset_squares: float = 0.0
    gains: float = 0.0
    gain_squares: float = 0.0
    noise_squares: float = 0.0

    def add(self, got: Tensor, truth: Tensor) -> None:
        """Both are (samples, positions, channels)."""
        usable = truth.abs() < torch.finfo(torch.float16).max
        errors, truth = (got.double() - truth).where(usable, 0).nan_to_num_(0, 0, 0), truth.where(usable, 0)
        offsets = errors.mean(1)
        # A slope against each sample's own values: the few that lie near zero must not rule it.
        power = truth.square().sum((1, 2))
        gains = (errors * truth).sum((1, 2)) / (power + 0.1 * power.mean()).clamp(min=1e-300) * 1.1
        self.count += len(errors)
        self.offsets = self.offsets + offsets.sum(0)
        self.offset_squares += float(offsets.square().mean(1).sum())
        self.gains += float(gains.sum())
        self.gain_squares += float(gains.square().sum())

    @property
    def offset(self) -> float:
        """The root mean square over channels of the mean error."""
        return float((self.offsets / self.count).square().mean().sqrt())

    @property
    def gain(self) -> float:
        return self.gains / self.count

    @property
    def noise(self) -> float:
        return math.sqrt(self.noise_squares / self.count)

    def stands_out(self, mean: float, squares: float, channels: int) -> bool:
        """Whether a mean is too large to be left over from errors that scatter as these do."""
        variance = max(0.0, squares / self.count - mean**2) / (self.count - 1)
        return mean**2 > variance * (1 + (_STANDARD_ERRORS**2 - 1) / math.sqrt(channels))


Key = tuple[str, int]
"""An output's path, and its number of channels."""


class SystematicErrors:
    """The errors of every backend of one precision, across calls."""

    def __init__(self, reference: Reference, seed: int) -> None:
        self._reference, self._seed = reference, seed
        self._epsilon = max(floats.epsilon(reference.working), reference.coarsest)
        self._sums: dict[tuple[str, Key], _Residuals] = defaultdict(_Residuals)
        self._known: set[int] = set()
        self._calls: list[Call] = []
        self._honest: tuple[int, list[dict[Key, _Residuals]]] = 0, []

    def add(self, side: str, outputs: trees.Leaves, envelope: Envelope) -> Fault | None:
        """Take in outputs that are each within rounding, and say if all so far are not."""
        if self._epsilon < floats.epsilon(torch.float16):
            return None
        call = envelope.call
        self._keep(call)
        for path, got in _per_sample(outputs, envelope.truth.outputs, call).items():
            spread = envelope.spreads[path]
            truth = _by_channel(spread.truth)
            if not (rows := self._fresh(side, path, truth)):
                continue
            key = path, truth.shape[2]
            sums = self._sums[side, key]
            sums.add(_by_channel(got)[rows], truth[rows])
            typical = _by_channel(spread.typical.where(spread.truth.abs() < torch.finfo(torch.float16).max, 0))
            sums.noise_squares += float(typical[rows].square().mean((1, 2)).sum())
            if sums.count >= _FEWEST_SAMPLES and (words := self._objection(sums, key)):
                name = trees.output_name(path)
                return Fault(
                    side, "values", f"a systematic error: over {sums.count:,} samples, {name} {words}", None, path
                )
        return None

    def _keep(self, call: Call) -> None:
        held = sum(values.numel() for kept in self._calls for values in kept.tensors.values())
        enough = sum(kept.samples for kept in self._calls) >= _KEPT_SAMPLES or held > _KEPT_ELEMENTS
        if not enough and all(kept.digest != call.digest for kept in self._calls):
            self._calls.append(call.copy())

    def _fresh(self, side: str, path: str, truth: Tensor) -> list[int]:
        """A sample that comes again is rounded the same way again, and is no new evidence."""
        rows = []
        for row, values in enumerate(truth):
            known = hash((side, path, values.float().numpy().tobytes()))
            if known not in self._known and len(self._known) < _REMEMBERED_SAMPLES:
                self._known.add(known)
                rows.append(row)
        return rows

    def _objection(self, sums: _Residuals, key: Key) -> str | None:
        gain, offset = sums.gain, sums.offset
        if abs(gain) > _GAIN_FLOOR * self._epsilon and sums.stands_out(gain, sums.gain_squares, 1):
            honest = _rms([run[key].gain for run in self._reweighted() if key in run])
            if abs(gain) > _WEIGHTS_FACTOR * honest:
                return f"is {abs(gain):.2%} too {'large' if gain > 0 else 'small'}, which rounding does not explain"
        if offset > _OFFSET_FLOOR * sums.noise and sums.stands_out(offset, sums.offset_squares, key[1]):
            honest = _rms([run[key].offset for run in self._reweighted() if key in run])
            if offset > _WEIGHTS_FACTOR * honest:
                return (
                    f"is off in the same direction by {offset:.3g} (root mean square), where rounding the weights "
                    f"another way moves it by {honest:.3g}"
                )
        return None

    def _reweighted(self) -> list[dict[Key, _Residuals]]:
        if self._honest[0] != len(self._calls):
            runs: list[dict[Key, _Residuals]] = [defaultdict(_Residuals) for _ in range(_REWEIGHTED_RUNS)]
            try:
                for call in self._calls:
                    truth = self._reference.truth(call).outputs
                    for number, run in enumerate(runs):
                        outputs = self._reference.reweighted(call, self._seed * _REWEIGHTED_RUNS + number)
                        for path, got in _per_sample(outputs, truth, call).items():
                            values = _by_channel(got)
                            run[path, values.shape[2]].add(values, _by_channel(truth[path]))
            except NoReference:
                runs = []
            self._honest = len(self._calls), runs
        return self._honest[1]


def _per_sample(outputs: trees.Leaves, truth: trees.Leaves, call: Call) -> trees.Leaves:
    """The real outputs that have a row for each sample."""
    return {
        path: got
        for path, got in outputs.items()
        if got.is_floating_point()
        and got.layout == torch.strided
        and got.numel()
        and got.shape == truth[path].shape
        and got.shape[:1] == (call.samples,)
    }


def _rms(values: list[float]) -> float:
    return math.sqrt(sum(value**2 for value in values) / len(values)) if values else math.inf
