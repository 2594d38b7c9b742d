"""`compare` and `assert_same`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from samebits import defaults
from samebits.backends.backend import BackendLike, parse_backends
from samebits.comparison.gates import Limits
from samebits.comparison.loop import ComparisonLoop, Listener
from samebits.comparison.preparing import Prepared, prepare
from samebits.comparison.probes import result_with_probes
from samebits.comparison.results import Comparison
from samebits.errors import UsageError
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import Testbed
from samebits.models.loading import ModelLike
from samebits.models.weights import unchanged
from samebits.recordings.format import Recording
from samebits.recordings.stand_in import stand_in
from samebits.tasks.driving import Decoding
from samebits.tasks.table import AnswerLike, parse_task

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
    max_flip_rate: float | None = None,
    max_kl: float | None = None,
    max_accuracy_drop: float | None = None,
    isolate: bool = False,
    timeout: float = defaults.TIMEOUT,
    ray: str | None = None,
    resume: Path | str | None = None,
) -> Comparison:
    """Do the backends agree, and if not, is it rounding? The first one is the one that you validated.

    `inputs` is one call, an iterable of calls, prompts or a path. A language model writes `new_tokens` tokens for
    each prompt, and every backend decodes `decode` of the prompts (or "all") token by token. With `isolate`,
    backends run in child processes, where one that dies or gives no answer within `timeout` seconds is a fault.
    The `max_` arguments limit what a backend may lose. Without any, one changed answer is a finding.

    With a recording among the backends, `inputs` may be None for the recorded ones, and with nothing but recordings
    so may `model`. `ray` is a cluster's address or "local". `resume` is a folder that keeps unfinished work.
    """
    task, decoding, backends = parse_task(answer), Decoding(new_tokens, decode), parse_backends(on, at_least=2)
    limits = Limits(max_flip_rate, max_kl, max_accuracy_drop)
    if model is None:
        if not all(backend.is_recording for backend in backends):
            raise UsageError("There is no model: name MODEL, since only recordings can be compared without one.")
        model = stand_in(Recording(backends[0].options["file"]))
    with open_testbed(model, backends, seed=seed, isolate=isolate, timeout=timeout, ray=ray, resume=resume) as testbed:
        result = compare_inputs(testbed, inputs, limit, task, decoding)
        testbed.finish()
        return result.allowing(limits)


def compare_inputs(
    testbed: Testbed, inputs: object, limit: int | None, answer: AnswerLike, decoding: Decoding
) -> Comparison:
    prepared = prepare(testbed, inputs, limit, answer, decoding)
    with compared(testbed, prepared) as loop:
        return result_with_probes(loop, {label: executor.recording for label, executor in prepared.recordings.items()})


@contextmanager
def compared(testbed: Testbed, prepared: Prepared, listener: Listener | None = None) -> Iterator[ComparisonLoop]:
    """The loop after it has run, with its backends still open."""
    with nullcontext() if prepared.holding == "private" else unchanged(testbed.model.module):
        loop = ComparisonLoop(testbed, prepared, listener)
        loop.run()
        yield loop


def assert_same(
    model: ModelLike | None, inputs: object, on: Iterable[BackendLike] = DEFAULT_BACKENDS, **options: Any
) -> Comparison:
    """`compare`, raising AssertionError with the explanation unless the result is `ok`."""
    __tracebackhide__ = True
    result = compare(model, inputs, on, **options)
    if not result.ok:
        raise AssertionError(str(result))
    return result
