"""What `search` returns."""

import statistics
from dataclasses import dataclass, field
from typing import Any, Literal

from samebits.backends.runner import Evidence
from samebits.comparison.results import Chimera as Chimera
from samebits.results import Rate, document, plain


@dataclass(frozen=True)
class Pockets:
    conflicts: dict[int, Rate]
    """For each distance in ULP, the share of random points at that distance on which the answers differ."""

    @property
    def noise_ulps(self) -> int:
        """A magnitude for `keyed_noise`: ten times the furthest distance at which any point conflicted."""
        return 10 * max((distance for distance, rate in self.conflicts.items() if rate.count), default=1)

    def __str__(self) -> str:
        shares = ", ".join(f"{rate.share:.1%} at {distance:,}" for distance, rate in self.conflicts.items())
        return (
            f"Pockets: of the points around the chimeras, the backends part on {shares} ULP. "
            f"If you use sb.keyed_noise, give it ulps={self.noise_ulps} or more."
        )

    def to_dict(self) -> dict[str, Any]:
        return document("pockets", **plain(self), noise_ulps=self.noise_ulps)


@dataclass(frozen=True)
class Search:
    model: str
    method: str
    target: str
    backends: dict[str, Evidence | None]
    searched: int
    skipped: int
    """Samples that the time budget did not reach."""
    chimeras: list[Chimera]
    differed: bool
    """Whether the backends gave different scores on any input that was tried."""
    seconds: float
    verdict: Literal["fault", "inconclusive"] | None = None
    """Set only if a backend crashed or did not really run."""
    problem: str | None = None
    classes: tuple[str, ...] = field(default=(), metadata={"json": False})
    pockets: Pockets | None = None

    @property
    def rate(self) -> Rate:
        return Rate.of(len(self.chimeras), self.searched)

    @property
    def median_change(self) -> float | None:
        return statistics.median(each.change for each in self.chimeras) if self.chimeras else None

    @property
    def findings(self) -> set[str]:
        return {name for name, found in {"fault": self.verdict == "fault", "chimeras": self.chimeras}.items() if found}

    def class_name(self, label: int | str) -> str:
        if isinstance(label, str):
            return repr(label)
        return f"{self.classes[label]} ({label})" if label < len(self.classes) else str(label)

    @property
    def summary(self) -> str:
        both = " and ".join(self.backends)
        if self.verdict:
            return f"{self.verdict.capitalize()}: {self.problem}"
        if self.chimeras:
            size = f"{self.median_change:.3g}"
            change = f"change of {size} words" if self.method == "words" else f"largest change of {size}"
            return (
                f"Chimeras: valid inputs split {both} near {len(self.chimeras):,} of {self.searched:,} samples, "
                f"with a median {change}."
            )
        if not self.differed:
            return f"No chimera: {both} gave the same scores on every input tried near {self.searched:,} samples."
        return f"No chimera was found near {self.searched:,} samples, but {both} differ, so some may exist."

    @property
    def next_step(self) -> str:
        if self.verdict:
            return "Remove the cause above and search again."
        if self.chimeras and self.method == "words":
            return "Nearly every healthy model has chimeras. If strangers write your prompts, run samebits harden."
        if self.chimeras:
            return (
                "Nearly every healthy model has chimeras. If strangers choose your inputs, "
                "run samebits harden to choose a defence."
            )
        return "Search more samples for a firmer result." if self.differed else "Nothing to fix on this machine."

    @property
    def notes(self) -> list[str]:
        skipped = [f"The time budget left {self.skipped:,} samples unsearched."] if self.skipped else []
        return skipped + ([str(self.pockets)] if self.pockets else [])

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.notes, f"Next: {self.next_step}"])

    def to_dict(self) -> dict[str, Any]:
        return document("search", **plain(self), rate=self.rate, summary=self.summary, next_step=self.next_step)
