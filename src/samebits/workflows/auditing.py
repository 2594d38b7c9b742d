"""`audit`: compare, then spend a time budget on the steps that follow from the verdict."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from samebits import defaults
from samebits.backends.backend import BackendLike
from samebits.backends.lineup import check_limit, line_up
from samebits.chimeras.plan import Plan
from samebits.chimeras.results import Chimera, Search
from samebits.chimeras.searching import as_searched
from samebits.comparison.answers import AnswerLike, parse_answer
from samebits.comparison.comparing import DEFAULT_BACKENDS, check_flip_rate, compare_inputs
from samebits.comparison.prompted import Generation
from samebits.comparison.results import Comparison, Verdict
from samebits.detection.results import Scan
from samebits.diagnosis.choosing import Inputs
from samebits.diagnosis.results import Location
from samebits.models.loading import ModelLike
from samebits.results import document
from samebits.timing import Budget
from samebits.workflows.audit_steps import Steps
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

    @property
    def verdict(self) -> Verdict:
        return "fault" if any(each.verdict == "fault" for each in self.searches) else self.comparison.verdict

    @property
    def flips(self) -> list[int]:
        return self.comparison.flips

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
            chimeras=self.chimeras,
            comparison=self.comparison.to_dict(),
            module=self.module,
            location=self.location and self.location.to_dict(),
            searches=searches,
            scan=self.scan and self.scan.to_dict(),
            hardening=self.hardening and self.hardening.to_dict(),
            skipped=self.skipped,
            next_step=self.next_step,
        )


def audit(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    answer: AnswerLike = "auto",
    limit: int | None = None,
    seed: int = 0,
    new_tokens: int = defaults.NEW_TOKENS,
    decode: int | str = defaults.DECODE,
    max_flip_rate: float = 0.0,
    budget: float = defaults.BUDGET,
    search_samples: int = defaults.SEARCH_SAMPLES,
    isolate: bool = False,
    timeout: float = defaults.TIMEOUT,
    on_verdict: Callable[[Comparison], object] | None = None,
) -> Audit:
    """Compare on all inputs, tell `on_verdict`, then spend `budget` seconds on locating, scanning and searching.

    The search needs a path, prompts or one tensor of samples, which it reads as `search` does.
    """
    check_limit(limit)
    check_flip_rate(max_flip_rate)
    parsed, generation = parse_answer(answer), Generation(new_tokens, decode)
    with line_up(model, on, seed=seed, isolate=isolate, timeout=timeout) as lineup:
        source = Inputs(lineup, as_searched(inputs, lineup.model, limit), limit)
        comparison = compare_inputs(lineup, source.given, limit, parsed, generation, seed).allowing(max_flip_rate)
        if on_verdict is not None:
            on_verdict(comparison)
        steps, plan = Steps(lineup, comparison, inputs, Budget(budget)), Plan(answer=answer, seed=abs(seed), pockets=2)
        location, scan = steps.locate(source), steps.scan(limit)
        searches = steps.search(plan, search_samples)
        hardening = steps.try_guard(plan, searches)
        return Audit(comparison, searches, steps.skipped, location, scan, hardening)
