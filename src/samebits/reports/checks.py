"""A result as a list of checks, each passed, failed or not made. JUnit and SARIF both show these."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from samebits.chimeras.results import Search
from samebits.comparison.results import Comparison
from samebits.defaults import FAIL_ON
from samebits.errors import printable
from samebits.workflows.auditing import Audit

Checked = Comparison | Search | Audit
NO_PROBES = "chimeras, as no recorded probes were compared: record with --probes, or run samebits search."
RULES = {
    "fault": "A backend is further from the float64 reference than rounding explains, or crashes.",
    "flips": "Answers on the given inputs change between backends.",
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
    outcome: Literal["passed", "noted", "failed", "unknown", "skipped"]
    """`noted` is a finding that the run was not asked to fail on."""
    message: str


def model_of(result: Checked) -> str:
    return printable((result.comparison if isinstance(result, Audit) else result).model)


def checks(result: Checked, fail_on: Collection[str] | None) -> list[Check]:
    """`fail_on` is by default the command's own. Text is escaped, since XML cannot hold control characters."""
    if fail_on is None:
        fail_on = ["fault", "chimeras"] if isinstance(result, Search) else FAIL_ON.split(",")
    found, findings = [], list(_findings(result))
    if isinstance(result, Comparison) and "chimeras" in fail_on and not result.probes:
        findings.append(("chimeras", "recorded probes", None, f"Skipped: {NO_PROBES}"))
    for rule, subject, finding, message in findings:
        outcome: Literal["passed", "noted", "failed", "unknown", "skipped"]
        if finding is None:
            outcome = "unknown" if rule == "inconclusive" or (rule in fail_on and rule != "suspicious") else "skipped"
        else:
            outcome = "passed" if not finding else "failed" if rule in fail_on else "noted"
        found.append(Check(rule, printable(subject), outcome, printable(message.replace("\n", " "))))
    return found


def _findings(result: Checked) -> Iterator[tuple[str, str, bool | None, str]]:
    """Rule, subject, whether it was found (None if that is not known) and message."""
    if isinstance(result, Audit):
        yield from _findings(result.comparison)
        for search in result.searches:
            yield from _findings(search)
        if result.scan:
            yield "suspicious", "scan", None if result.scan.verdict else result.scan.suspicious, result.scan.summary
        for number, reason in enumerate(result.skipped, 1):
            unsearched = len(result.searches) < len(result.comparison.pairs) and reason.startswith("the search")
            yield "chimeras" if unsearched else "skipped", f"skipped work {number}", None, f"Skipped: {reason}"
    elif isinstance(result, Search):
        subject = f"search on {' and '.join(result.backends)}"
        if result.verdict:
            yield result.verdict, subject, True if result.verdict == "fault" else None, result.summary
        else:
            yield "chimeras", subject, bool(result.chimeras), result.summary
    else:
        for pair in result.pairs:
            subject = f"{pair.first.label} and {pair.second.label}"
            if pair.verdict == "inconclusive":
                yield "inconclusive", subject, None, str(pair)
                continue
            yield "fault", subject, pair.verdict == "fault", str(pair)
            if pair.flip_rate:
                yield "flips", subject, pair.too_many_flips, f"Changed answers between {subject}: {pair.flip_rate}."
        if result.nan_samples:
            yield "nan", "every backend", True, f"NaN from finite inputs on {len(result.nan_samples):,} samples."
        if result.probes:
            yield "chimeras", "recorded probes", bool(result.chimeras), f"Probes that split them: {result.probes}."
