"""What a deployed model leaves of the splits, and what it costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.backends.backend import Backend
from samebits.chimeras.plan import Plan
from samebits.chimeras.results import Chimera, Search
from samebits.chimeras.searching import PASSES, search_inputs
from samebits.comparison.comparing import compare
from samebits.defences.examples import Example, prompt_example
from samebits.defences.guarding import reference_for
from samebits.defences.serving import require_real
from samebits.errors import UsageError
from samebits.execution.lineup import Lineup, line_up
from samebits.execution.local import Side
from samebits.inputs.call import Call
from samebits.results import Rate
from samebits.tasks import answers
from samebits.timing import best_seconds
from samebits.workflows.hardening.results import Trial
from samebits.workflows.hardening.subject import Deployment, Subject, answers_alone


@dataclass
class Gauge:
    """Holds what the undefended model showed, which is measured first."""

    subject: Subject
    inputs: object
    plan: Plan
    search_samples: int
    search: Search | None = None
    unsearched: str | None = None
    validated: Tensor | None = None
    seconds: float = math.nan

    def measure(self, trial: Trial, deployment: Deployment) -> Trial:
        examples, rule = self.subject.examples, self.subject.answer
        with line_up(deployment.model, deployment.backends, seed=self.subject.seed) as lineup:
            sides = [lineup.open(backend, examples[0].call) for backend in lineup.backends]
            outputs = [[side.run(each.call) for each in examples] for side in sides]
            require_real(deployment.sides)
            seconds = best_seconds(lambda: [sides[1].run(each.call) for each in examples])
            self.seconds = seconds if math.isnan(self.seconds) else self.seconds
            trial = replace(trial, same_bits=_same_bits(outputs), slowdown=seconds / self.seconds)
            if rule is None:
                return trial
            given = [
                _joined([each.answers(out, rule) for each, out in zip(examples, row, strict=True)]) for row in outputs
            ]
            self.validated = given[0] if self.validated is None else self.validated
            labels = [each.call.labels for each in examples if each.call.labels is not None]
            right = rule.correct(given[1], torch.cat(labels)) if len(labels) == len(examples) else None
            trial = replace(
                trial,
                flips=_rate(_differ(given)),
                changed=_rate(_differ([self.validated, given[1]])),
                accuracy=None if right is None else _rate(right),
            )
            if self.search and self.search.chimeras and trial.lines:
                left = [self._splits(each, sides, rule) for each in self.search.chimeras]
                trial = replace(trial, survivors=_rate(torch.tensor(left)))
            trial = self._attack(trial, lineup, seconds / len(given[0]))
            require_real(deployment.sides)
            return trial

    def vouch_for_exact(self, trial: Trial) -> Trial:
        """The trial, with a problem unless the exact model differs from the plain one by rounding at most."""
        if trial.problem:
            return trial
        verdict = self._exact_verdict
        if verdict == "fault":
            return replace(trial, problem="The exact arithmetic and the model differ by more than rounding.")
        if verdict == "inconclusive" and (trial.changed is None or trial.changed.count):
            return replace(trial, problem="It could not be shown that the exact arithmetic changes only rounding.")
        return trial

    @cached_property
    def _exact_verdict(self) -> str:
        subject, calls = self.subject, [example.call for example in self.subject.examples]
        return compare(
            subject.model,
            self.inputs if calls[0].procedure else calls,
            ["eager", Backend.from_callable(reference_for(subject.model.module, "exact"), "exact")],
            answer=subject.answer.name if subject.answer and subject.answer.has_margin else None,
            limit=sum(call.samples for call in calls),
            seed=subject.seed,
            new_tokens=1,
        ).verdict

    def _splits(self, chimera: Chimera, sides: Sequence[Side], rule: answers.Answer) -> bool:
        model = self.subject.model
        if isinstance(chimera.input, str):
            example = prompt_example(model, [replace(chimera.original, text=chimera.input)])
        else:
            example = Example(Call((model.prepare(chimera.input[None]),)))
        return bool(_differ(answers_alone(sides, example, rule)))

    def _attack(self, trial: Trial, lineup: Lineup, sample_seconds: float) -> Trial:
        if self.unsearched:
            return trial
        plan = self.plan
        if self.search and not trial.lines:
            return _attacked(trial, self.search)
        if self.search:
            # A search that fails uses all its passes. It gets what the budget buys, and never fewer than three
            # times what the undefended model took.
            least = 3 * max((each.passes for each in self.search.chimeras), default=100)
            plan = replace(plan, passes=max(least, min(PASSES, int((plan.budget or 0) / sample_seconds / 4))))
        found = self._search(lineup, plan)
        if found is None:
            return trial
        self.search = self.search or found
        return _attacked(trial, found)

    def _search(self, lineup: Lineup, plan: Plan) -> Search | None:
        try:
            found = search_inputs(lineup, self.inputs, None, self.search_samples, plan)
            if not found.searched and found.seconds >= (plan.budget or math.inf):
                found = search_inputs(lineup, self.inputs, None, 1, replace(plan, budget=None))
        except UsageError as reason:
            if self.search:
                raise
            self.unsearched = f"No search attacked the defences. {reason}"
            return None
        return found


def _attacked(trial: Trial, search: Search) -> Trial:
    if search.verdict:
        return replace(trial, problem=search.problem or search.summary)
    return replace(trial, attacked=search.rate, problem=search.problem)


def _same_bits(outputs: list[list[Any]]) -> bool:
    first, *others = (list(trees.leaves(row).values()) for row in outputs)
    return bool(first) and all(len(each) == len(first) and all(map(floats.same_bits, first, each)) for each in others)


def _joined(rows: list[Tensor]) -> Tensor:
    """Answers of different widths, as from sequences of different lengths, are filled up."""
    width = max(each.shape[1] for each in rows)
    return torch.cat([torch.nn.functional.pad(each.long(), (0, width - each.shape[1])) for each in rows])


def _differ(given: Sequence[Tensor]) -> Tensor:
    return torch.stack([(each != given[0]).any(1) for each in given[1:]]).any(0)


def _rate(hits: Tensor) -> Rate:
    return Rate.of(int(hits.sum()), len(hits))
