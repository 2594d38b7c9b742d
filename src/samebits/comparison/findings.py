"""What a comparison finds out about each backend. Findings are only ever added, and each result follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from samebits.backends.runner import Evidence
from samebits.comparison.results import Answer, Cause, Fault, Question, SideResult
from samebits.reference.envelope import Envelope
from samebits.results import Rate


@dataclass(frozen=True)
class Doubt:
    """Why a backend cannot be cleared, and what to do."""

    side: str
    reason: str
    question: Question | None = None
    """For a quantised backend, the question that stays open."""


@dataclass(frozen=True)
class Answered:
    """A check of a quantised backend ran and found nothing wrong. One that fails yields a `Fault` with `question`."""

    side: str
    question: Question
    detail: str
    """What was checked, as a sentence."""


@dataclass(frozen=True)
class NotCheckable:
    """A question does not apply to this kind of backend. That is shown, and unlike a `Doubt` it bars no verdict."""

    side: str
    question: Question
    reason: str
    """As a sentence."""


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


Finding = Fault | Doubt | Void | Checked | Answered | NotCheckable
T = TypeVar("T", Fault, Doubt, Void)
_NO_CHECK = Answer("not checkable", "No check of this ran on it.")


class Findings:
    def __init__(self) -> None:
        self._first: dict[tuple[type, str], Fault | Doubt | Void] = {}
        self._errors: dict[str, dict[int, float]] = {}
        self._stepped: dict[str, set[int]] = {}
        self._answers: dict[tuple[str, Question], Answer] = {}
        self._causes: dict[str, dict[Cause, None]] = {}

    def add(self, finding: Finding) -> None:
        if isinstance(finding, Fault):
            self._causes.setdefault(finding.side, {}).update(dict.fromkeys(finding.causes))
        if isinstance(finding, Fault | Doubt | Answered | NotCheckable) and finding.question:
            key = finding.side, finding.question
            self._answers[key] = Answer.worst(filter(None, [self._answers.get(key), _as_answer(finding)]))
        if isinstance(finding, Answered | NotCheckable):
            return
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

    def answer(self, label: str, question: Question) -> Answer | None:
        return self._answers.get((label, question))

    def result(
        self, label: str, evidence: Evidence | None, repeatable: bool | None, accuracy: Rate | None, format: str | None
    ) -> SideResult:
        if void := self.first(Void, label):
            return SideResult(label, evidence, None, void.reason, {}, repeatable, accuracy, format)
        fault, found, errors = self.first(Fault, label), self.first(Doubt, label), self.errors(label)
        doubt = found.reason if found else evidence.fallback if evidence else None
        # The backend's own word names the cause better than its errors do, and holds where no reference exists.
        explained = fault is None or fault.kind in ("values", "precision", "dtype")
        if evidence and evidence.lowered and explained and not doubt:
            fault = Fault(label, "precision", f"less precision than was asked for, {evidence.lowered.rstrip('.')}")
        if not (fault or doubt or errors):
            doubt = "no sample was checked against float64, as the comparison ended early."
        if format and not (fault or doubt or self.answer(label, "soundness")):
            doubt = f"it runs in {format}, and its layers were not checked: judge its changed answers yourself."
        fault = fault and replace(fault, causes=tuple(self._causes.get(label, ())))
        asked: tuple[Question, ...] = ("runtime", "soundness") if format else ()
        questions = {question: self.answer(label, question) or _NO_CHECK for question in asked}
        return SideResult(label, evidence, fault, doubt, errors, repeatable, accuracy, format, questions)


def _as_answer(finding: Fault | Doubt | Answered | NotCheckable) -> Answer:
    if isinstance(finding, Fault):
        return Answer("failed", f"It has {finding.message}.")
    if isinstance(finding, Answered):
        return Answer("answered", finding.detail)
    return Answer("not checkable", finding.reason[:1].upper() + finding.reason[1:])
