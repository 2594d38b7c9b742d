"""A result as a list of checks, each passed, failed or not made. JUnit and SARIF both show these."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from samebits.chimeras.results import Search
from samebits.comparison.gates import Gate
from samebits.comparison.results import QUESTIONS, Comparison
from samebits.errors import printable
from samebits.reports.failing import FailOn, failing, unmade
from samebits.workflows.audit_results import Audit

Checked = Comparison | Search | Audit
Outcome = Literal["passed", "noted", "failed", "unknown", "skipped"]
"""`noted` is a finding that the run was not asked to fail on."""
RULES = {
    "fault": "A backend is further from the float64 reference than rounding or its format explains, or crashes.",
    "flips": "Answers on the given inputs change between backends.",
    "loss": "A backend's KL divergence or drop in accuracy is over its limit.",
    "nan": "Every backend gives NaN from finite inputs.",
    "chimeras": "Crafted, valid inputs get another answer from each backend.",
    "suspicious": "The weights seem shaped to exploit the difference between backends.",
    "inconclusive": "The check could not be made.",
}


@dataclass(frozen=True)
class Check:
    rule: str
    subject: str
    """The backends. With `rule`, it names the same check in every run."""
    outcome: Outcome
    message: str


def model_of(result: Checked) -> str:
    return printable((result.comparison if isinstance(result, Audit) else result).model)


def checks(result: Checked, fail_on: FailOn) -> list[Check]:
    """Text is escaped, since XML cannot hold control characters."""
    fails = failing(result, fail_on)
    missing = (Check(rule, "asked for by name", "unknown", text) for rule, text in unmade(result, fail_on).items())
    return [
        Check(
            each.rule,
            printable(each.subject),
            "noted" if each.outcome == "failed" and each.rule not in fails else each.outcome,
            printable(each.message.replace("\n", " ")),
        )
        for each in (*_checks(result), *missing)
    ]


def _made(rule: str, subject: str, found: bool, message: str) -> Check:
    return Check(rule, subject, "failed" if found else "passed", message)


def _checks(result: Checked) -> Iterator[Check]:
    if isinstance(result, Audit):
        return _of_audit(result)
    return iter([_of_search(result)]) if isinstance(result, Search) else _of_comparison(result)


def _of_audit(result: Audit) -> Iterator[Check]:
    yield from _of_comparison(result.comparison)
    if result.location and result.location.culprit and result.comparison.verdict != "fault":
        yield _made("fault", "a module alone", True, result.location.summary)
    yield from map(_of_search, result.searches)
    if result.scan and result.scan.verdict:
        yield Check("suspicious", "scan", "skipped", result.scan.summary)
    elif result.scan:
        yield _made("suspicious", "scan", result.scan.suspicious, result.scan.summary)
    for number, reason in enumerate(result.skipped, 1):
        yield Check("skipped", f"skipped work {number}", "skipped", f"Skipped: {reason}")


def _of_search(result: Search) -> Check:
    subject = f"search on {' and '.join(result.backends)}"
    if result.verdict == "inconclusive":
        return Check("inconclusive", subject, "unknown", result.summary)
    return _made(result.verdict or "chimeras", subject, bool(result.findings), result.summary)


def _of_gate(gate: Gate, subject: str) -> Check:
    rule, subject = ("flips", subject) if gate.name == "max_flip_rate" else ("loss", f"{gate.option} on {subject}")
    return Check(rule, subject, "unknown" if gate.outcome == "inconclusive" else gate.outcome, str(gate))


def _of_comparison(result: Comparison) -> Iterator[Check]:
    for pair in result.pairs:
        subject = f"{pair.first.label} and {pair.second.label}"
        if pair.verdict == "inconclusive" and (pair.first.doubt or pair.second.doubt):
            yield Check("inconclusive", subject, "unknown", str(pair))
            continue
        yield _made("fault", subject, pair.verdict == "fault", str(pair))
        for question, answer in pair.questions.items():
            if answer.status == "not checkable":
                yield Check("skipped", f"{question} of {subject}", "skipped", f"{QUESTIONS[question]} {answer.detail}")
        yield from (_of_gate(gate, subject) for gate in pair.gates)
        if pair.flip_rate and all(gate.name != "max_flip_rate" for gate in pair.gates):
            yield _made("flips", subject, pair.too_many_flips, f"Changed answers between {subject}: {pair.flip_rate}.")
    if result.nan_samples:
        yield _made("nan", "every backend", True, f"NaN from finite inputs on {len(result.nan_samples):,} samples.")
    if result.probes:
        yield _made("chimeras", "recorded probes", bool(result.chimeras), f"Probes that split them: {result.probes}.")
