"""The user's limits on what a backend may lose, each decided by its confidence interval."""

import math
from dataclasses import dataclass
from typing import Literal

from samebits.comparison.intervals import Estimate
from samebits.errors import UsageError

_WHAT = {
    "max_flip_rate": ("share of changed answers", "the model has no answer to compare: set answer (--answer)"),
    "max_kl": (
        "mean KL divergence",
        "it is measured on a language model's tokens only: give prompts, or drop the limit",
    ),
    "max_accuracy_drop": ("drop in accuracy", "no labels gave an accuracy: give labelled inputs, or drop the limit"),
}


@dataclass(frozen=True)
class Limits:
    """None is no limit. Without one on the flip rate, see `Pair.too_many_flips`."""

    max_flip_rate: float | None = None
    max_kl: float | None = None
    max_accuracy_drop: float | None = None

    def __post_init__(self) -> None:
        shares = {"rate of changed answers": self.max_flip_rate, "drop in accuracy": self.max_accuracy_drop}
        for what, share in shares.items():
            if share is not None and not 0 <= share < 1:
                raise UsageError(f"The allowed {what} is {share}: give a share below 1, such as 0.01 for 1%.")
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise UsageError(f"The allowed KL divergence is {self.max_kl}: give 0 or more nats, such as 0.05.")


@dataclass(frozen=True)
class Gate:
    name: str
    """One of the fields of `Limits`."""
    limit: float
    outcome: Literal["passed", "failed", "inconclusive"]
    estimate: Estimate | None
    """None if it could not be measured."""
    more_samples: int | None = None
    """For an inconclusive one, about how many more samples like these would decide it, if any number would."""

    @classmethod
    def decide(cls, name: str, limit: float, estimate: Estimate | None) -> "Gate":
        if estimate is None:
            return cls(name, limit, "inconclusive", None)
        if estimate.high <= limit or estimate.low > limit:
            return cls(name, limit, "passed" if estimate.high <= limit else "failed", estimate)
        return cls(name, limit, "inconclusive", estimate, estimate.more_needed(limit))

    @property
    def option(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def __str__(self) -> str:
        (what, unmeasured), estimate, limit = _WHAT[self.name], self.estimate, f"{self.option} {self.limit:g}"
        if estimate is None:
            return f"The {what} cannot be held to {limit}, as {unmeasured}."
        form = ".3g" if self.name == "max_kl" else "z.2%"
        found = f"The {what}, {estimate.value:{form}} (95% interval {estimate.low:{form}} to {estimate.high:{form}}),"
        if self.outcome != "inconclusive":
            return f"{found} is {'within' if self.outcome == 'passed' else 'over'} {limit}."
        if self.more_samples is None:
            return f"{found} is too near {limit} for any number of samples to tell: move the limit."
        return f"{found} may be on either side of {limit}: about {self.more_samples:,} more samples would tell."
