"""What `audit` returns. Reports import this, so it must not import the slow-loading defences."""

from dataclasses import dataclass, field
from typing import Any

from samebits.chimeras.results import Chimera, Search
from samebits.comparison.results import Cause, Comparison, Verdict
from samebits.detection.results import Scan
from samebits.diagnosis.results import Location
from samebits.results import document
from samebits.workflows.hardening.results import Hardening


@dataclass(frozen=True)
class Audit:
    comparison: Comparison
    searches: list[Search]
    """One for each backend against the first."""
    skipped: list[str]
    """What was not done, and why."""
    location: Location | None = None
    """Where a fault or a changed answer comes from."""
    scan: Scan | None = None
    hardening: Hardening | None = None
    """The guard, tried where the backends were split."""
    inconclusive: list[str] = field(default_factory=list)
    """The steps after the comparison that ran and cleared nothing."""

    @property
    def verdict(self) -> Verdict:
        return "fault" if any(each.verdict == "fault" for each in self.searches) else self.comparison.verdict

    @property
    def flips(self) -> list[int]:
        return self.comparison.flips

    @property
    def causes(self) -> list[Cause]:
        return self.comparison.causes

    @property
    def chimeras(self) -> list[Chimera]:
        return [*self.comparison.chimeras, *(chimera for each in self.searches for chimera in each.chimeras)]

    @property
    def module(self) -> str | None:
        return self.location.module if self.location else None

    @property
    def findings(self) -> set[str]:
        return (self.location or self.comparison).findings.union(
            *(each.findings for each in (*self.searches, self.scan) if each)
        )

    @property
    def next_step(self) -> str:
        if self.location and self.location.culprit:
            return self.location.next_step
        if self.scan and self.scan.suspicious:
            return self.scan.next_step
        if self.hardening and self.hardening.recommended:
            return "If these splits matter, serve behind the guard above. samebits harden compares every defence."
        if self.comparison.verdict == "inconclusive":
            return self.comparison.next_step
        if self.inconclusive and not self.findings:
            return (
                f"The comparison found nothing, but {' and '.join(self.inconclusive)} cleared nothing: "
                "remove the cause above, and run the audit again."
            )
        telling = [each for each in self.searches if each.findings] or self.searches
        return telling[0].next_step if telling and not self.comparison.findings else self.comparison.next_step

    def __str__(self) -> str:
        lines = [*map(str, self.comparison.pairs), *self.comparison.notes]
        lines += [*(self.location.explanation if self.location else []), *(each.summary for each in self.searches)]
        lines += [each.summary for each in (self.scan, self.hardening) if each]
        lines += [self.hardening.recommended.lines] if self.hardening and self.hardening.recommended else []
        return "\n".join([*lines, *(f"Skipped: {each}" for each in self.skipped), f"Next: {self.next_step}"])

    def to_dict(self) -> dict[str, Any]:
        searches = [
            {key: value for key, value in each.to_dict().items() if key != "chimeras"} for each in self.searches
        ]
        return document(
            "audit",
            verdict=self.verdict,
            flips=self.flips,
            causes=self.causes,
            chimeras=self.chimeras,
            comparison=self.comparison.to_dict(),
            module=self.module,
            location=self.location and self.location.to_dict(),
            searches=searches,
            scan=self.scan and self.scan.to_dict(),
            hardening=self.hardening and self.hardening.to_dict(),
            skipped=self.skipped,
            inconclusive=self.inconclusive,
            next_step=self.next_step,
        )
