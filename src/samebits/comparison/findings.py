"""What a comparison finds out about each backend. Findings are only ever added, and each result follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from samebits.backends.runner import Evidence
from samebits.comparison.results import Fault, SideResult
from samebits.reference.envelope import Envelope
from samebits.results import Rate


@dataclass(frozen=True)
class Doubt:
    """Why a backend cannot be cleared, and what to do."""

    side: str
    reason: str


@dataclass(frozen=True)
class Void:
    """Nothing else that was found about a backend counts, as for a recording of other weights, inputs or code."""

    side: str
    reason: str


@dataclass(frozen=True)
class Checked:
    """Some samples were judged against the reference."""

    side: str
    errors: dict[int, float]
    """The largest absolute error of each."""
    envelope: Envelope | None = None
    stepped: Sequence[int] = ()
    """Those on which a count, order, index or sign is not float64's, as a tie or a threshold explains."""


Finding = Fault | Doubt | Void | Checked
T = TypeVar("T", Fault, Doubt, Void)


class Findings:
    def __init__(self) -> None:
        self._first: dict[tuple[type, str], Fault | Doubt | Void] = {}
        self._errors: dict[str, dict[int, float]] = {}
        self._stepped: dict[str, set[int]] = {}

    def add(self, finding: Finding) -> None:
        if not isinstance(finding, Checked):
            self._first.setdefault((type(finding), finding.side), finding)
            return
        self._stepped.setdefault(finding.side, set()).update(finding.stepped)
        errors = self._errors.setdefault(finding.side, {})
        errors |= {sample: max(error, errors.get(sample, 0.0)) for sample, error in finding.errors.items()}

    def first(self, kind: type[T], label: str) -> T | None:
        return found if isinstance(found := self._first.get((kind, label)), kind) else None

    def errors(self, label: str) -> dict[int, float]:
        return dict(self._errors.get(label, {}))

    def stepped(self, label: str) -> set[int]:
        return self._stepped.get(label, set())

    def is_open(self, label: str) -> bool:
        """Whether the backend could still pass, so that judging it further tells something."""
        return not any((kind, label) in self._first for kind in (Fault, Doubt, Void))

    def result(
        self, label: str, evidence: Evidence | None, repeatable: bool | None, accuracy: Rate | None
    ) -> SideResult:
        if void := self.first(Void, label):
            return SideResult(label, evidence, None, void.reason, {}, repeatable, accuracy)
        fault, found, errors = self.first(Fault, label), self.first(Doubt, label), self.errors(label)
        doubt = found.reason if found else evidence.fallback if evidence else None
        # The backend's own word names the cause better than its errors do, and holds where no reference exists.
        explained = fault is None or fault.kind in ("values", "precision", "dtype")
        if evidence and evidence.lowered and explained and not doubt:
            fault = Fault(label, "precision", f"less precision than was asked for, {evidence.lowered.rstrip('.')}")
        if not (fault or doubt or errors):
            doubt = "no sample was checked against float64, as the comparison ended early."
        return SideResult(label, evidence, fault, doubt, errors, repeatable, accuracy)
