"""What fails a check. The exit code, JUnit and SARIF all follow this."""

from collections.abc import Collection

from samebits.chimeras.results import Search
from samebits.comparison.results import Comparison, Pair
from samebits.defaults import FAIL_ON
from samebits.diagnosis.results import Location
from samebits.errors import UsageError
from samebits.reports.reported import Reported
from samebits.workflows.audit_results import Audit
from samebits.workflows.hardening.results import Hardening
from samebits.workflows.recording import Record

FINDINGS = (*FAIL_ON, "chimeras")
FailOn = Collection[str] | None
"""Names of findings, as a list or with commas. None is the command's own set."""


def named_findings(fail_on: FailOn) -> set[str]:
    given = fail_on.split(",") if isinstance(fail_on, str) else fail_on or ()
    names = {name.strip().lower() for name in given} - {""}
    choices = f"choose from {', '.join(FINDINGS)}, or none."
    # An unset variable in a CI script must not switch every finding off.
    if isinstance(fail_on, str) and not names:
        raise UsageError(f"The findings to fail on are empty: {choices}")
    if unknown := names - {*FINDINGS, "none"}:
        raise UsageError(f"There is no finding {min(unknown)!r}: {choices}")
    return names - {"none"}


def failing(result: Reported | Record, fail_on: FailOn) -> set[str]:
    """To set a limit on the loss is to ask for that finding, so only `none` silences it."""
    own = FINDINGS if isinstance(result, Search | Hardening) else FAIL_ON
    names = set(own) if fail_on is None else named_findings(fail_on)
    return names | {"loss"} if names else names


def unmade(result: Reported | Record, fail_on: FailOn) -> dict[str, str]:
    """The findings that were asked for by name and could not be looked for, each with a sentence on why."""
    named, reasons = named_findings(fail_on), {}
    if isinstance(result, Comparison) and not result.probes:
        reasons["chimeras"] = "no recorded probes were compared: record with --probes, or run samebits search."
    if isinstance(result, Audit) and len(result.searches) < len(result.comparison.pairs):
        reasons["chimeras"] = "a search was skipped."
    if isinstance(result, Audit) and (result.scan is None or result.scan.verdict):
        reasons["suspicious"] = "the scan was skipped or inconclusive."
    if "fault" not in named and not all(map(_has_answers, _pairs(result))):
        reasons["flips"] = "a backend gave no answers to compare: mend its fault, or set --answer."
    return {name: f"Not checked: {name}, as {reason}" for name, reason in reasons.items() if name in named}


def exit_code(result: Reported | Record, fail_on: FailOn = None) -> int:
    """A fault stands whatever else is unknown. Other findings do not, since a random model changes answers too."""
    found = result.findings & failing(result, fail_on)
    verdicts = [result.verdict, *(pair.verdict for pair in _pairs(result))]
    if "inconclusive" in verdicts and "fault" not in found:
        return 2
    if found:
        return 1
    if any(pair.undecided for pair in _pairs(result)):
        return 2
    return 2 if unmade(result, fail_on) or (isinstance(result, Location) and result.unanswered) else 0


def _pairs(result: Reported | Record) -> list[Pair]:
    comparison = result.comparison if isinstance(result, Audit | Location) else result
    return comparison.pairs if isinstance(comparison, Comparison) else []


def _has_answers(pair: Pair) -> bool:
    broken = any(side.fault and side.fault.kind in ("crash", "shape") for side in (pair.first, pair.second))
    return pair.flip_rate is not None and not broken
