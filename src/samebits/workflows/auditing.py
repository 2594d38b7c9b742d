"""`audit`: compare, then spend a time budget on the steps that follow from the verdict."""

from collections.abc import Callable, Iterable

from samebits import defaults
from samebits.backends.backend import BackendLike
from samebits.chimeras.plan import Plan
from samebits.chimeras.searching import as_searched
from samebits.comparison.comparing import DEFAULT_BACKENDS, check_flip_rate, compare_inputs
from samebits.comparison.prompted import Generation
from samebits.comparison.results import Comparison
from samebits.diagnosis.choosing import Inputs
from samebits.execution.lineup import check_limit, line_up
from samebits.models.loading import ModelLike
from samebits.tasks.answers import AnswerLike, parse_answer
from samebits.timing import Budget
from samebits.workflows.audit_results import Audit
from samebits.workflows.audit_steps import Steps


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
