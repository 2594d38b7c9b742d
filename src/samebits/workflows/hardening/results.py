"""What `harden` returns."""

from dataclasses import dataclass
from typing import Any, Literal

from samebits.results import Rate, document, plain


@dataclass(frozen=True)
class Trial:
    """One defence, measured. A figure is None where it could not be."""

    defence: str
    lines: str = ""
    """Python to paste, where `model` is the module and `inputs` are ordinary inputs."""
    proof: bool = False
    """Whether it rules splits out by design. The others only make them harder to find."""
    flips: Rate | None = None
    """The user's own samples on which the backends still answer differently."""
    survivors: Rate | None = None
    """The undefended model's chimeras that still split."""
    attacked: Rate | None = None
    """New chimeras, from a search that may query the defended model."""
    same_bits: bool | None = None
    changed: Rate | None = None
    """Served answers that differ from the validated, undefended model's."""
    accuracy: Rate | None = None
    slowdown: float | None = None
    problem: str | None = None

    @property
    def splits(self) -> int:
        return sum(rate.count for rate in (self.flips, self.survivors, self.attacked) if rate)

    @property
    def holds(self) -> bool:
        return self.proof and not (self.problem or self.splits) and bool(self.attacked or self.same_bits)


@dataclass(frozen=True)
class Hardening:
    model: str
    backends: list[str]
    undefended: Trial
    trials: list[Trial]
    notes: list[str]

    @property
    def recommended(self) -> Trial | None:
        """The fastest that holds by design and held under attack. The supervisor must be clearly faster to win,
        since it needs the validated backend wherever the model is served."""
        held = [each for each in self.trials if each.holds]
        handicaps = {"supervisor": 2}
        return min(held, key=lambda each: (each.slowdown or 1) * handicaps.get(each.defence, 1), default=None)

    @property
    def verdict(self) -> Literal["inconclusive"] | None:
        return None if self.recommended or self.findings else "inconclusive"

    @property
    def findings(self) -> set[str]:
        left = not self.recommended and any(each.splits for each in (self.undefended, *self.trials))
        return {"chimeras"} if left else set()

    @property
    def summary(self) -> str:
        if best := self.recommended:
            return f"Recommended: {best.defence}, which left no split, at {best.slowdown:.2f} times the serving time."
        if self.undefended.problem and not self.trials:
            return f"Inconclusive: {self.undefended.problem}"
        return (
            "No defence was shown to remove the splits."
            if self.findings
            else "Inconclusive: no defence could be shown to hold."
        )

    @property
    def next_step(self) -> str:
        if self.recommended:
            return "Validate the hardened model as a new one: backends that agree can agree on a planted answer."
        return "Remove the causes above and harden again, or validate on the backend that you serve."

    @property
    def remarks(self) -> list[str]:
        # Without trials, the summary gives the undefended model's problem.
        trials = [self.undefended, *self.trials] if self.trials else []
        return [*(f"{trial.defence}: {trial.problem}" for trial in trials if trial.problem), *self.notes]

    def __str__(self) -> str:
        lines = [self.recommended.lines] if self.recommended else []
        return "\n".join([self.summary, *lines, *self.remarks, f"Next: {self.next_step}"])

    def to_dict(self) -> dict[str, Any]:
        best = self.recommended and self.recommended.defence
        return document("harden", **plain(self), verdict=self.verdict, recommended=best, next_step=self.next_step)
