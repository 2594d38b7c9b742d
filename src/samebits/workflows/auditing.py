"""`audit`: compare, then spend a time budget on the steps that follow from the verdict."""

from collections.abc import Callable, Iterable

from samebits import defaults
from samebits.backends.backend import BackendLike
from samebits.chimeras.plan import Plan
from samebits.chimeras.searching import as_searched
from samebits.comparison.comparing import DEFAULT_BACKENDS, compare_inputs
from samebits.comparison.gates import Limits
from samebits.comparison.results import Comparison
from samebits.diagnosis.choosing import Inputs
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import check_limit
from samebits.models.loading import ModelLike
from samebits.tasks.driving import Decoding
from samebits.tasks.table import AnswerLike, parse_task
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
    max_flip_rate: float | None = None,
    max_kl: float | None = None,
    max_accuracy_drop: float | None = None,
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
    limits = Limits(max_flip_rate, max_kl, max_accuracy_drop)
    task, decoding = parse_task(answer), Decoding(new_tokens, decode)
    with open_testbed(model, on, seed=seed, isolate=isolate, timeout=timeout) as testbed:
        source = Inputs(testbed, as_searched(inputs, testbed.model, limit), limit, task, decoding)
        comparison = compare_inputs(testbed, source.given, limit, task, decoding).allowing(limits)
        if on_verdict is not None:
            on_verdict(comparison)
        steps, plan = Steps(testbed, comparison, inputs, Budget(budget)), Plan(answer=answer, seed=abs(seed), pockets=2)
        location, scan = steps.locate(source), steps.scan(limit)
        searches = steps.search(plan, search_samples)
        hardening = steps.try_guard(plan, searches)
        inconclusive = [*(["the scan"] if scan and scan.verdict else []), *steps.inconclusive]
        return Audit(comparison, searches, steps.skipped, location, scan, hardening, inconclusive)
