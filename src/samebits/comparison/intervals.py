"""95% intervals for what a gate limits, and how they would narrow with more samples like those seen."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from samebits.results import clopper_pearson

_Z = 1.959964
_FEWEST_PROMPTS = 4
_MOST_SAMPLES = 10**8


@dataclass(frozen=True)
class Estimate(ABC):
    samples: int
    value: float = field(init=False)
    low: float = field(init=False)
    high: float = field(init=False)

    def __post_init__(self) -> None:
        for name, number in zip(("low", "value", "high"), self.interval(self.samples), strict=True):
            object.__setattr__(self, name, number)

    @abstractmethod
    def interval(self, samples: int) -> tuple[float, float, float]:
        """The lower end, the estimate and the upper end, had this many samples given the same proportions."""

    def more_needed(self, limit: float) -> int | None:
        """How many more samples like these would leave the interval on one side of `limit`. None if no number would."""

        def decides(samples: int) -> bool:
            low, _, high = self.interval(samples)
            return high <= limit or low > limit

        too_few, enough = self.samples, _MOST_SAMPLES
        if not decides(enough):
            return None
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if decides(middle) else (middle, enough)
        return enough - self.samples


@dataclass(frozen=True)
class Share(Estimate):
    """With the interval of a `Rate`."""

    count: int

    def interval(self, samples: int) -> tuple[float, float, float]:
        low, high = clopper_pearson(self.count * samples / self.samples, samples)
        return low, self.count / self.samples, high


@dataclass(frozen=True)
class AccuracyDrop(Estimate):
    """The first backend's accuracy less the second's, on the same samples, with Tango's score interval."""

    lost: int
    """Samples that only the first got right."""
    gained: int
    p_value: float = field(init=False)
    """McNemar's exact test, two-sided."""

    def __post_init__(self) -> None:
        from scipy.special import bdtr

        super().__post_init__()
        differing = self.lost + self.gained
        tail = float(bdtr(min(self.lost, self.gained), differing, 0.5)) if differing else 1.0
        object.__setattr__(self, "p_value", min(1.0, 2 * tail))

    def interval(self, samples: int) -> tuple[float, float, float]:
        from scipy.optimize import bisect

        lost, gained = self.lost / self.samples, self.gained / self.samples
        drop = lost - gained

        def rejects(candidate: float) -> float:
            linear = (2 - drop) * candidate - lost - gained
            # The likeliest share of gained samples, were `candidate` the true drop.
            likeliest = (math.sqrt(max(0, linear**2 + 8 * gained * candidate * (1 - candidate))) - linear) / 4
            variance = (2 * likeliest + candidate * (1 - candidate)) / samples
            return 1.0 if (drop - candidate) ** 2 > _Z**2 * max(0, variance) else -1.0

        low, high = (end if drop == end else float(bisect(rejects, drop, end)) for end in (-1.0, 1.0))
        return low, drop, high


@dataclass(frozen=True)
class MeanKl(Estimate):
    """The mean over all steps. A prompt's steps are not independent, so the interval is over prompts."""

    mean: float = field(metadata={"json": False})
    scatter: float = field(metadata={"json": False})
    """The standard deviation of one prompt's pull on the mean."""

    @classmethod
    def of(cls, prompts: list[tuple[float, int]]) -> "MeanKl":
        """From each prompt's mean and number of steps."""
        count, steps = len(prompts), sum(length for _, length in prompts)
        mean = sum(kl * length for kl, length in prompts) / steps
        squares = sum(((kl - mean) * length * count / steps) ** 2 for kl, length in prompts)
        return cls(count, mean, math.sqrt(squares / max(1, count - 1)))

    def interval(self, samples: int) -> tuple[float, float, float]:
        from scipy.special import stdtrit

        if samples < _FEWEST_PROMPTS or not math.isfinite(self.mean):
            return 0.0, self.mean, math.inf
        # Divergences have a long upper tail, so Student's interval is taken on a log scale.
        relative = self.scatter / self.mean if self.mean else 0.0
        factor = math.exp(float(stdtrit(samples - 1, 0.975)) * relative / math.sqrt(samples))
        return self.mean / factor, self.mean, self.mean * factor
