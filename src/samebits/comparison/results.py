"""What `compare` returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from samebits.backends.runner import Evidence
from samebits.comparison.cost import Cost
from samebits.comparison.gates import Gate, Limits
from samebits.comparison.intervals import Estimate, Share
from samebits.results import Measure, Rate, document, plain
from samebits.tasks.tokens import Tokens

Verdict = Literal["fault", "inconclusive", "quantisation", "rounding", "identical"]
WORST_FIRST: tuple[Verdict, ...] = ("fault", "inconclusive", "quantisation", "rounding", "identical")
FaultKind = Literal["values", "nonfinite", "shape", "dtype", "side effect", "crash", "precision"]
Question = Literal["runtime", "soundness", "cost"]
Status = Literal["answered", "failed", "not checkable"]
QUESTIONS: dict[Question, str] = {
    "runtime": "Does the runtime compute the quantised graph?",
    "soundness": "Is it a sound quantisation of the model?",
    "cost": "What did it cost?",
}


@dataclass(frozen=True)
class Cause:
    """What explains a fault. It is listed only once a direct check has shown it."""

    name: str
    """Such as `weights` or `calibration`."""
    where: str
    """The layer, in the quantiser's own terms."""
    fix: str

    def __str__(self) -> str:
        return f"Cause: {self.name}, in {self.where}. {self.fix}"


@dataclass(frozen=True)
class Answer:
    """How one of the three questions about a quantised backend came out."""

    status: Status
    detail: str
    """What was found, or why nothing could be, as a sentence."""

    @staticmethod
    def worst(answers: "Iterable[Answer]") -> "Answer":
        return min(answers, key=lambda answer: ("failed", "not checkable", "answered").index(answer.status))


@dataclass(frozen=True)
class Fault:
    side: str
    kind: FaultKind
    message: str
    sample: int | None = None
    output: str | None = None
    causes: tuple[Cause, ...] = ()
    question: Question | None = None
    """For a quantised backend, the question that this fault answers with no."""


@dataclass(frozen=True)
class SideResult:
    """One backend, on its own."""

    label: str
    evidence: Evidence | None
    fault: Fault | None
    doubt: str | None
    """Why it could not be judged, and what to do."""
    errors: dict[int, float]
    """The largest absolute error against float64, for each sample that had the float64 run."""
    repeatable: bool | None
    """Whether a second run of the first call gave the same bits."""
    accuracy: Rate | None
    format: str | None = None
    """int8, int4 or fp8 for a quantised backend."""
    questions: dict[Question, Answer] = field(default_factory=dict)
    """For a quantised backend, its runtime and its soundness. The cost belongs to a pair."""


@dataclass(frozen=True)
class Distances:
    """Between two backends, over every element of every output."""

    max_absolute: float
    mean_absolute: float
    max_relative: float
    """Relative to the larger of the two values."""
    max_ulps: float | None
    median_ulps: float | None
    """Rounded up to a power of two. Both are None for a quantised pair."""
    differing: float
    """The share of elements that are not equal."""


@dataclass(frozen=True, eq=False)
class Chimera:
    """A valid input on which every backend gives another answer."""

    index: int
    name: str
    input: Any
    """A tensor in the shape and dtype of one sample, or a prompt's text."""
    original: Any = field(metadata={"json": False})
    answers: dict[str, int | str]
    change: float
    """The largest change to one pixel or feature, in the sample's own units, or the number of words changed."""
    passes: int
    """Forward and backward passes spent on it."""


@dataclass(frozen=True)
class Change:
    """One circumstance in which a recording and the run that it is compared with differ."""

    what: str
    first: str
    second: str

    def __str__(self) -> str:
        return f"{self.what} from {self.first} to {self.second}"


@dataclass(frozen=True)
class Pair:
    """One backend against the first."""

    first: SideResult
    second: SideResult
    same_bits: bool
    flips: list[int]
    flip_rate: Rate | None
    at_risk: Rate | None
    """Samples whose margin is at most twice the largest difference seen in the scores."""
    distances: Distances | None
    margins: list[float] = field(default_factory=list, metadata={"json": False})
    differences: list[float] = field(default_factory=list, metadata={"json": False})
    """With `margins`, one for each sample: the largest difference in its scores."""
    max_cosine_distance: float | None = None
    tokens: Tokens | None = None
    changes: list[Change] = field(default_factory=list)
    limits: Limits = field(default_factory=Limits, metadata={"json": False})
    measures: list[Measure] = field(default_factory=list)
    """The figures that this task's users know."""
    cost: Cost = field(default_factory=Cost)
    max_flip_rate: float = field(init=False)
    """The share of changed answers that is allowed."""
    gates: list[Gate] = field(init=False)
    """The limits that an interval decides."""
    questions: dict[Question, Answer] = field(init=False)
    """For a quantised pair, all three."""
    verdict: Verdict = field(init=False)

    def __post_init__(self) -> None:
        """The one place where findings become a verdict."""
        sides = self.first, self.second
        verdict = "identical" if self.same_bits else "quantisation" if self.quantised else "rounding"
        object.__setattr__(self, "max_flip_rate", self.limits.max_flip_rate or 0.0)
        object.__setattr__(self, "gates", list(self._gates()))
        object.__setattr__(self, "questions", dict(self._questions()) if self.quantised else {})
        # One limit that is certainly broken is a finding, whatever the others would show.
        undecided = self.undecided and not (self.too_many_flips or self.too_much_loss)
        verdict = "inconclusive" if undecided or any(side.doubt for side in sides) else verdict
        object.__setattr__(self, "verdict", "fault" if any(side.fault for side in sides) else verdict)

    def _gates(self) -> Iterator[Gate]:
        limits, rate = self.limits, self.flip_rate
        # No interval could show that a rate is zero, and under rounding the limit is on the samples at hand.
        flip_limit = (limits.max_flip_rate or None) if self.quantised else None
        asked: dict[str, tuple[float | None, Estimate | None]] = {
            "max_flip_rate": (flip_limit, Share(rate.total, rate.count) if rate and flip_limit else None),
            "max_kl": (limits.max_kl, self.cost.kl),
            "max_accuracy_drop": (limits.max_accuracy_drop, self.cost.accuracy_drop),
        }
        return (Gate.decide(name, limit, estimate) for name, (limit, estimate) in asked.items() if limit is not None)

    def _questions(self) -> Iterator[tuple[Question, Answer]]:
        sides = self.second, self.first
        for question in dict.fromkeys(question for side in sides for question in side.questions):
            yield question, Answer.worst(side.questions[question] for side in sides if question in side.questions)
        figures = [f"{name} {value}" for name, value in self.cost.figures()]
        figures = [f"changed answers {self.flip_rate}", *figures] if self.flip_rate else figures
        if not figures:
            yield "cost", Answer("not checkable", "No answers or outputs could be set side by side.")
            return
        status: Status = "failed" if any(gate.outcome == "failed" for gate in self.gates) else "answered"
        detail = "; ".join(figures)
        yield "cost", Answer(status, f"{detail[0].upper()}{detail[1:]}.")

    @property
    def quantised(self) -> bool:
        return bool(self.first.format or self.second.format)

    @property
    def too_many_flips(self) -> bool:
        """A quantised pair with only other limits is held to those: they say what loss the user accepts."""
        if self.quantised and self.gates and self.limits.max_flip_rate != 0:
            return any(gate.name == "max_flip_rate" and gate.outcome == "failed" for gate in self.gates)
        answered = self.flip_rate.total if self.flip_rate else 1
        return len(self.flips) / answered > self.max_flip_rate

    @property
    def too_much_loss(self) -> bool:
        return any(gate.name != "max_flip_rate" and gate.outcome == "failed" for gate in self.gates)

    @property
    def undecided(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.outcome == "inconclusive"]

    @property
    def ok(self) -> bool:
        return self.verdict in ("identical", "rounding", "quantisation") and not (
            self.too_many_flips or self.too_much_loss
        )

    @property
    def summary(self) -> str:
        """The verdict in one sentence."""
        sides, both = (self.first, self.second), f"{self.first.label} and {self.second.label}"
        if self.verdict == "fault":
            return "Fault: " + "; ".join(f"{side.label} has {side.fault.message}" for side in sides if side.fault) + "."
        if self.verdict == "inconclusive":
            if not (self.first.doubt or self.second.doubt):
                options = " and ".join(gate.option for gate in self.undecided)
                return f"Inconclusive: no fault was found in {both}, but {options} could not be decided."
            if self.first.doubt == self.second.doubt:
                return f"Inconclusive: {self.first.doubt}"
            return "Inconclusive: " + " ".join(f"{side.label}: {side.doubt}" for side in sides if side.doubt)
        if self.verdict == "identical":
            return f"Identical: {both} gave the same bits."
        changed = f", but {len(self.flips):,} answer{'s' * (len(self.flips) > 1)} changed" if self.flips else ""
        if self.verdict == "quantisation":
            formats = " and ".join(dict.fromkeys(side.format for side in sides if side.format))
            if self.questions["soundness"].status != "answered":
                return f"Quantisation: {both} differ as {formats} can, though only gross faults could show{changed}."
            return f"Quantisation: {both} differ as {formats} explains{changed}."
        size = f" (by up to {self.distances.max_absolute:.2g})" if self.distances else ""
        return f"Rounding: {both} differ only as rounding explains{size}{changed}."

    def __str__(self) -> str:
        lines = [self.summary]
        lines += [str(cause) for side in (self.first, self.second) if side.fault for cause in side.fault.causes]
        lines += [
            f"{QUESTIONS[question]} {_worded(question, answer, self.summary)}"
            for question, answer in self.questions.items()
        ]
        if self.quantised and self.cost.mixing and self.verdict != "fault":
            lines.append(str(self.cost.mixing))
        if self.flips:
            shown = ", ".join(map(str, self.flips[:10])) + ", ..." * (len(self.flips) > 10)
            rate = "" if self.quantised else f"{self.flip_rate}, "
            lines.append(f"Changed answers: {rate}at samples {shown}{'.' * (len(self.flips) <= 10)}")
        if self.flips and self.max_flip_rate and not self.quantised:
            lines.append(
                f"That is {'over' if self.too_many_flips else 'within'} the allowed {100 * self.max_flip_rate:g}%."
            )
        lines += map(str, self.gates)
        if self.changes:
            lines.append(f"What changed: {'; '.join(map(str, self.changes))}.")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        return document("pair", **plain(self))


def _worded(question: Question, answer: Answer, summary: str) -> str:
    if answer.status == "not checkable":
        return f"Not checkable. {answer.detail}"
    if question == "cost":
        return f"Too much. {answer.detail}" if answer.status == "failed" else answer.detail
    if answer.status == "answered":
        return f"Yes. {answer.detail}"
    return "No: see the fault." if answer.detail.removeprefix("It has ")[:-1] in summary else f"No. {answer.detail}"


@dataclass(frozen=True)
class Comparison:
    model: str
    samples: int
    answer: str | None
    pairs: list[Pair]
    nan_samples: list[int]
    """Samples with finite inputs on which every backend gave NaN, or no finite number."""
    notes: list[str]
    chimeras: list[Chimera] = field(default_factory=list)
    """The recorded probes on which the answers differ."""
    probes: Rate | None = None

    def allowing(self, limits: Limits) -> "Comparison":
        """The same result, held to these limits."""
        return replace(self, pairs=[replace(pair, limits=limits) for pair in self.pairs])

    @property
    def sides(self) -> list[SideResult]:
        return [self.pairs[0].first, *(pair.second for pair in self.pairs)]

    @property
    def verdict(self) -> Verdict:
        return min((pair.verdict for pair in self.pairs), key=WORST_FIRST.index)

    @property
    def flips(self) -> list[int]:
        return sorted({index for pair in self.pairs for index in pair.flips})

    @property
    def faults(self) -> list[Fault]:
        return [side.fault for side in self.sides if side.fault]

    @property
    def causes(self) -> list[Cause]:
        return [cause for fault in self.faults for cause in fault.causes]

    @property
    def ok(self) -> bool:
        return all(pair.ok for pair in self.pairs) and not self.nan_samples

    @property
    def findings(self) -> set[str]:
        flips = any(pair.too_many_flips for pair in self.pairs)
        present = {"fault": self.verdict == "fault", "flips": flips, "nan": self.nan_samples, "chimeras": self.chimeras}
        present["loss"] = any(pair.too_much_loss for pair in self.pairs)
        return {name for name, found in present.items() if found}

    @property
    def next_step(self) -> str:
        if self.verdict == "fault":
            faulty = " or ".join(fault.side for fault in self.faults)
            return f"Do not rely on {faulty} for this model until the fault is fixed or worked around."
        if self.verdict == "inconclusive":
            gates = [gate for pair in self.pairs for gate in pair.undecided]
            if not any(side.doubt for side in self.sides) and gates and all(gate.more_samples for gate in gates):
                return "Nothing is cleared yet: give more samples, so that each limit can be decided."
            return "Nothing is cleared yet: remove the cause above and run the check again."
        if costly := [pair for pair in self.pairs if pair.quantised and not pair.ok]:
            if any(pair.gates for pair in costly):
                return "Keep the layers that do most damage in float: samebits locate ranks them."
            return (
                "Say what loss you accept, with --max-flip-rate, --max-kl or --max-accuracy-drop, "
                "or run samebits locate for the layers to keep in float."
            )
        if "loss" in self.findings:
            return "Raise the precision, since rounding alone costs more than you allow."
        if "flips" in self.findings:
            return (
                "Validate on the backend that you serve, or raise the precision, since these answers hang on rounding. "
                "--sweep shows which serving condition matters."
            )
        if self.nan_samples:
            return "Find where the model itself makes NaN: the backends only agree on it."
        if self.flips:
            return "Nothing to fix, as the changes are within what you allow."
        if self.chimeras:
            return "No answer on your inputs changed. If strangers choose them, validate and serve on one backend."
        if at_risk := max((each.at_risk.count for each in self.pairs if each.at_risk), default=0):
            return f"No answer changed, but {at_risk:,} came close: raise the precision, or run samebits harden."
        if self.verdict in ("identical", "quantisation") or self.probes or self.answer not in ("argmax", "tokens"):
            return "Nothing to fix for inputs like these."
        return "No answer changed. To see whether crafted inputs can split the backends, run samebits search."

    def __str__(self) -> str:
        return "\n".join([*map(str, self.pairs), *self.notes, f"Next: {self.next_step}"])

    def to_dict(self) -> dict[str, Any]:
        derived = {"verdict": self.verdict, "flips": self.flips, "ok": self.ok, "next_step": self.next_step}
        summary = " ".join(pair.summary for pair in self.pairs)
        return document("compare", **plain(self), **derived, causes=self.causes, summary=summary)
