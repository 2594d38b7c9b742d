"""`compare` and `assert_same`."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from samebits import defaults, progress
from samebits.backends.backend import BackendLike
from samebits.backends.recording import Recording, is_recording
from samebits.comparison.probes import result_with_probes
from samebits.comparison.prompted import Generation, compare_prompts
from samebits.comparison.results import Comparison
from samebits.comparison.session import USUAL, Hearing, Session
from samebits.errors import UsageError
from samebits.execution.lineup import Lineup, check_limit, line_up
from samebits.inputs.call import Call, join
from samebits.inputs.prompts import are_prompts, read_prompts
from samebits.models.loading import ModelLike
from samebits.tasks.answers import Answer, AnswerLike, parse_answer

DEFAULT_BACKENDS = ("eager", "inductor")


def compare(
    model: ModelLike | None,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    answer: AnswerLike = "auto",
    limit: int | None = None,
    seed: int = 0,
    new_tokens: int = defaults.NEW_TOKENS,
    decode: int | str = defaults.DECODE,
    max_flip_rate: float = 0.0,
    isolate: bool = False,
    timeout: float = defaults.TIMEOUT,
    ray: str | None = None,
    resume: Path | str | None = None,
) -> Comparison:
    """Do the backends agree, and if not, is it rounding? The first one is the one that you validated.

    `inputs` is one call, an iterable of calls, prompts or a path. A language model writes `new_tokens` tokens for
    each prompt, and every backend decodes `decode` of the prompts (or "all") token by token. With `isolate`,
    backends run in child processes, where one that dies or gives no answer within `timeout` seconds is a fault.

    With a recording among the backends, `inputs` may be None for the recorded ones, and with nothing but recordings
    so may `model`. `ray` is a cluster's address or "local". `resume` is a folder that keeps unfinished work.
    """
    parsed, generation = parse_answer(answer), Generation(new_tokens, decode)
    check_flip_rate(max_flip_rate)
    with line_up(model, on, seed=seed, isolate=isolate, timeout=timeout, ray=ray, resume=resume) as lineup:
        result = compare_inputs(lineup, inputs, limit, parsed, generation, seed)
        lineup.finish()
        return result.allowing(max_flip_rate)


def check_flip_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise UsageError(f"The allowed rate of changed answers is {rate}: give a share below 1, such as 0.01 for 1%.")


def recording_at(inputs: object) -> Recording | None:
    """The recording that is given as INPUTS, if one is."""
    return Recording(Path(inputs)) if isinstance(inputs, str | os.PathLike) and is_recording(Path(inputs)) else None


def compare_inputs(
    lineup: Lineup,
    inputs: object,
    limit: int | None,
    answer: Answer | None,
    generation: Generation,
    seed: int,
    hearing: Hearing = USUAL,
) -> Comparison:
    check_limit(limit)
    if inputs is None and not lineup.recordings:
        raise UsageError("There are no inputs: give INPUTS, or a recording among the backends.")
    if inputs is not None and not lineup.has_model:
        raise UsageError("Inputs need a model to prepare them: name MODEL, or leave out the inputs too.")
    if recording := (lineup.recordings[0] if inputs is None else recording_at(inputs)):
        inputs = recording.inputs()
    if are_prompts(inputs, lineup.model.text):
        return compare_prompts(lineup, read_prompts(inputs, limit), answer, generation, seed, hearing)
    return compare_lineup(lineup, *lineup.calls(inputs, limit), answer, seed, hearing)


def compare_lineup(
    lineup: Lineup, calls: Iterator[Call], total: int | None, answer: Answer | None, seed: int, hearing: Hearing = USUAL
) -> Comparison:
    session = Session(lineup, answer, seed, hearing)
    batch = max(backend.options.get("batch", 1) for backend in lineup.backends)
    joined = ((join(group), [each.samples for each in group] if group[1:] else None) for group in _groups(calls, batch))
    with progress.task("Comparing" if lineup.backends[1:] else "Recording", total) as advance:
        for call, sizes in lineup.ahead(joined, lambda each: each):
            session.add(call, sizes)
            advance(call.samples)
            if not session.running:
                break
    return result_with_probes(session)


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
    model: ModelLike | None, inputs: object, on: Iterable[BackendLike] = DEFAULT_BACKENDS, **options: Any
) -> Comparison:
    """`compare`, raising AssertionError with the explanation unless the result is `ok`."""
    __tracebackhide__ = True
    result = compare(model, inputs, on, **options)
    if not result.ok:
        raise AssertionError(str(result))
    return result
