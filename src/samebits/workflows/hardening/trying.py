"""`harden`: measure the undefended model, then each defence, in the same way."""

import contextlib
from collections.abc import Iterable, Sequence

from samebits import defaults, progress, trees
from samebits.backends.backend import BackendLike
from samebits.backends.pairing import two_backends
from samebits.chimeras.plan import Plan
from samebits.chimeras.results import Search
from samebits.comparison.comparing import DEFAULT_BACKENDS
from samebits.defences.examples import Example, read_examples
from samebits.errors import SamebitsError, UsageError
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import Testbed, check_limit
from samebits.models.loading import ModelLike
from samebits.tasks.classification import Classification
from samebits.tasks.generation import Generation
from samebits.tasks.table import AnswerLike, settled, task_for
from samebits.tasks.task import Task
from samebits.workflows.hardening.candidates import CANDIDATES
from samebits.workflows.hardening.measuring import Gauge
from samebits.workflows.hardening.results import Hardening, Trial
from samebits.workflows.hardening.subject import HardeningTarget


def _task(testbed: Testbed, example: Example, answer: AnswerLike) -> Task | None:
    output, task = testbed.check_input(example.call), task_for(testbed.model, answer, bool(example.prompts)).answering
    task = Classification() if isinstance(task, Generation) else settled(task, trees.leaves(output), example.batch)
    return None if task.whole_set or example.changed(output, output, task) is None else task


def harden(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    defences: Iterable[str] | None = None,
    answer: AnswerLike = "auto",
    limit: int | None = defaults.HARDEN_LIMIT,
    seed: int = 0,
    budget: float = defaults.ATTACK_BUDGET,
    search_samples: int = defaults.SEARCH_SAMPLES,
) -> Hardening:
    """Apply each defence, attack it with a search that may query it, and measure what it leaves and costs.

    The first backend is the validated one and the second is timed. `budget` is the seconds of each attack.
    """
    check_limit(limit)
    given = [defences] if isinstance(defences, str) else defences or CANDIDATES
    names = list(dict.fromkeys(each.strip().lower() for each in given))
    if unknown := [each for each in names if each not in CANDIDATES]:
        raise UsageError(f"There is no defence {unknown[0]!r}: choose from {', '.join(CANDIDATES)}.")
    plan = Plan(answer=answer, seed=seed, budget=budget)
    with open_testbed(model, two_backends(on, "harden"), seed=seed) as testbed:
        return harden_testbed(testbed, inputs, names, limit, plan, search_samples)


def harden_testbed(
    testbed: Testbed,
    inputs: object,
    names: Sequence[str],
    limit: int | None,
    plan: Plan,
    search_samples: int,
    found: Search | None = None,
) -> Hardening:
    """`found` is a search of the undefended model that has been made already."""
    examples = list(read_examples(testbed, inputs, limit))
    with contextlib.ExitStack() as children:
        task = _task(testbed, examples[0], plan.answer)
        subject = HardeningTarget(testbed.model, testbed.backends, examples, task, plan.seed, children)
        gauge = Gauge(subject, inputs, plan, min(search_samples, limit or search_samples), found)
        undefended = _tried(gauge, "none")
        trials = [] if undefended.slowdown is None else [_tried(gauge, name) for name in names]
    notes = [gauge.unsearched] if gauge.unsearched else []
    if subject.task is None:
        notes.append(
            "The model has no answer to split, or none that one sample decides, so only the bits were compared."
        )
    elif gauge.search and not (gauge.search.chimeras or gauge.search.verdict):
        notes.append("The search did not split the undefended model either, so finding nothing says little.")
    return Hardening(testbed.model.name, [each.label for each in testbed.backends], undefended, trials, notes)


def _tried(gauge: Gauge, name: str) -> Trial:
    subject, candidate = gauge.subject, CANDIDATES.get(name)
    try:
        with progress.task(f"Trying {name}" if candidate else "Measuring the model as it is"):
            if candidate is None:
                return gauge.measure(Trial(name), subject.plain)
            if candidate.changes_model and any(each.runner.is_foreign(each.options) for each in subject.backends):
                raise UsageError("It changes the model, and a backend runs your own file or function.")
            deployment, lines = candidate.apply(subject)
            trial = gauge.measure(Trial(name, lines, candidate.proof), deployment)
            return gauge.vouch_for_exact(trial) if candidate.serves_exact else trial
    except SamebitsError as error:
        return Trial(name, problem=str(error))
