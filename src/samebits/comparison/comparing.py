"""`compare` and `assert_same`."""

from collections.abc import Iterable, Iterator
from typing import Any

from samebits import progress
from samebits.backends.backend import BackendLike
from samebits.backends.lineup import TIMEOUT, Lineup, check_limit, line_up
from samebits.comparison.answers import Answer, AnswerLike, parse_answer
from samebits.comparison.prompted import Generation, compare_prompts
from samebits.comparison.results import Comparison
from samebits.comparison.session import Session
from samebits.inputs.call import Call, join
from samebits.inputs.prompts import are_prompts, read_prompts
from samebits.models.loading import ModelLike

DEFAULT_BACKENDS = ("eager", "inductor")


def compare(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    answer: AnswerLike = "auto",
    limit: int | None = None,
    seed: int = 0,
    new_tokens: int = 16,
    decode: int | str = 4,
    isolate: bool = False,
    timeout: float = TIMEOUT,
) -> Comparison:
    """Do the backends agree, and if not, is it rounding? The first one is the one that you validated.

    `inputs` is one call, an iterable of calls, prompts or a path. A language model writes `new_tokens` tokens for
    each prompt, and every backend decodes `decode` of the prompts (or "all") token by token. With `isolate`,
    backends run in child processes, where one that dies or gives no answer within `timeout` seconds is a fault.
    """
    parsed, generation = parse_answer(answer), Generation(new_tokens, decode)
    with line_up(model, on, seed=seed, isolate=isolate, timeout=timeout) as lineup:
        return compare_inputs(lineup, inputs, limit, parsed, generation, seed)


def compare_inputs(
    lineup: Lineup, inputs: object, limit: int | None, answer: Answer | None, generation: Generation, seed: int
) -> Comparison:
    check_limit(limit)
    if are_prompts(inputs):
        return compare_prompts(lineup, read_prompts(inputs, limit), answer, generation, seed)
    return compare_lineup(lineup, *lineup.calls(inputs, limit), answer, seed)


def compare_lineup(
    lineup: Lineup, calls: Iterator[Call], total: int | None, answer: Answer | None, seed: int
) -> Comparison:
    session = Session(lineup, answer, seed)
    batch = max(backend.options.get("batch", 1) for backend in lineup.backends)
    with progress.task("Comparing", total) as advance:
        for group in _groups(calls, batch):
            session.add(call := join(group), [each.samples for each in group] if len(group) > 1 else None)
            advance(call.samples)
            if not session.running:
                break
    return session.result()


def _groups(calls: Iterator[Call], batch: int) -> Iterator[list[Call]]:
    """Consecutive calls that together fill whole batches, since `batch=N` may be larger than any one call."""
    group: list[Call] = []
    for call in calls:
        if group and not group[0].joins(call):
            yield group
            group = []
        group.append(call)
        samples = sum(each.samples for each in group)
        if samples % batch == 0 or samples >= 4 * batch:
            yield group
            group = []
    if group:
        yield group


def assert_same(
    model: ModelLike, inputs: object, on: Iterable[BackendLike] = DEFAULT_BACKENDS, **options: Any
) -> Comparison:
    """`compare`, raising AssertionError with the explanation unless the result is `ok`."""
    __tracebackhide__ = True
    result = compare(model, inputs, on, **options)
    if not result.ok:
        raise AssertionError(str(result))
    return result
