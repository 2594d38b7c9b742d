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
from samebits.execution.lineup import Lineup, check_limit, line_up
from samebits.models.loading import ModelLike
from samebits.tasks import answers
from samebits.workflows.hardening.candidates import CANDIDATES
from samebits.workflows.hardening.measuring import Gauge
from samebits.workflows.hardening.results import Hardening, Trial
from samebits.workflows.hardening.subject import Subject


def _answer(lineup: Lineup, example: Example, answer: answers.AnswerLike) -> answers.Answer | None:
    parsed, text = answers.parse_answer(answer), lineup.model.text
    output = trees.leaves(lineup.check_input(example.call))
    if parsed is None or parsed.kind == "neighbours" or (example.call.procedure and text and text.kind == "embedding"):
        return None
    if parsed.kind != "auto":
        return parsed
    return answers.Answer("argmax") if example.call.procedure else answers.guess_answer(output, example.call.rows)


def harden(
    model: ModelLike,
    inputs: object,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    defences: Iterable[str] | None = None,
    answer: answers.AnswerLike = "auto",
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
    with line_up(model, two_backends(on, "harden"), seed=seed) as lineup:
        return harden_lineup(lineup, inputs, names, limit, plan, search_samples)


def harden_lineup(
    lineup: Lineup,
    inputs: object,
    names: Sequence[str],
    limit: int | None,
    plan: Plan,
    search_samples: int,
    found: Search | None = None,
) -> Hardening:
    """`found` is a search of the undefended model that has been made already."""
    examples = list(read_examples(lineup, inputs, limit))
    with contextlib.ExitStack() as children:
        answer = _answer(lineup, examples[0], plan.answer)
        subject = Subject(lineup.model, lineup.backends, examples, answer, plan.seed, children)
        gauge = Gauge(subject, inputs, plan, min(search_samples, limit or search_samples), found)
        undefended = _tried(gauge, "none")
        trials = [] if undefended.slowdown is None else [_tried(gauge, name) for name in names]
    notes = [gauge.unsearched] if gauge.unsearched else []
    if subject.answer is None:
        notes.append("The model has no answer to split, so only the bits were compared: set answer if it has one.")
    elif gauge.search and not (gauge.search.chimeras or gauge.search.verdict):
        notes.append("The search did not split the undefended model either, so finding nothing says little.")
    return Hardening(lineup.model.name, [each.label for each in lineup.backends], undefended, trials, notes)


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
