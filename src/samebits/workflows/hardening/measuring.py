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
from samebits.execution.executor import Executor
from samebits.execution.starting import open_testbed
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.results import Rate
from samebits.tasks.task import Task
from samebits.timing import best_seconds
from samebits.workflows.hardening.results import Trial
from samebits.workflows.hardening.subject import Deployment, HardeningTarget, answers_alone


@dataclass
class Gauge:
    """Holds what the undefended model showed, which is measured first."""

    subject: HardeningTarget
    inputs: object
    plan: Plan
    search_samples: int
    search: Search | None = None
    unsearched: str | None = None
    validated: Sequence[Any] = ()
    """The first backend's output for each example."""
    seconds: float = math.nan

    def measure(self, trial: Trial, deployment: Deployment) -> Trial:
        examples, rule = self.subject.examples, self.subject.task
        with open_testbed(deployment.model, deployment.backends, seed=self.subject.seed) as testbed:
            sides = [testbed.open(backend, examples[0].call) for backend in testbed.backends]
            outputs = [[side.run(each.call) for each in examples] for side in sides]
            require_real(deployment.sides)
            seconds = best_seconds(lambda: [sides[1].run(each.call) for each in examples])
            self.seconds = seconds if math.isnan(self.seconds) else self.seconds
            trial = replace(trial, same_bits=_same_bits(outputs), slowdown=seconds / self.seconds)
            if rule is None:
                return trial
            self.validated = self.validated or outputs[0]
            flips = self._changed(outputs[0], outputs[1], rule)
            graded = (
                rule.correct(example.read(output, rule), example.batch)
                for example, output in zip(examples, outputs[1], strict=True)
            )
            right = [found for found in graded if found is not None and len(found)]
            trial = replace(
                trial,
                flips=_rate(flips),
                changed=_rate(self._changed(self.validated, outputs[1], rule)),
                accuracy=_rate(torch.cat(right)) if len(right) == len(examples) else None,
            )
            if self.search and self.search.chimeras and trial.lines:
                left = [self._splits(each, sides, rule) for each in self.search.chimeras]
                trial = replace(trial, survivors=_rate(torch.tensor(left)))
            trial = self._attack(trial, testbed, seconds / len(flips))
            require_real(deployment.sides)
            return trial

    def _changed(self, first: Sequence[Any], second: Sequence[Any], task: Task) -> Tensor:
        """For each sample, from two runs' outputs for all examples."""
        pairs = zip(self.subject.examples, first, second, strict=True)
        found = (example.changed(one, other, task) for example, one, other in pairs)
        return torch.cat([changed for changed in found if changed is not None])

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
            answer="auto" if calls[0].procedure else None,
            limit=sum(call.samples for call in calls),
            seed=subject.seed,
            new_tokens=1,
        ).verdict

    def _splits(self, chimera: Chimera, sides: Sequence[Executor], rule: Task) -> bool:
        model = self.subject.model
        if isinstance(chimera.input, str):
            example = prompt_example(model, [replace(chimera.original, text=chimera.input)])
        else:
            example = Example(Call((model.prepare(chimera.input[None]),)))
        first, *others = answers_alone(sides, example, rule)
        return not all(torch.equal(first, other) for other in others)

    def _attack(self, trial: Trial, testbed: Testbed, sample_seconds: float) -> Trial:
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
        found = self._search(testbed, plan)
        if found is None:
            return trial
        self.search = self.search or found
        return _attacked(trial, found)

    def _search(self, testbed: Testbed, plan: Plan) -> Search | None:
        try:
            found = search_inputs(testbed, self.inputs, None, self.search_samples, plan)
            if not found.searched and found.seconds >= (plan.budget or math.inf):
                found = search_inputs(testbed, self.inputs, None, 1, replace(plan, budget=None))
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


def _rate(hits: Tensor) -> Rate:
    return Rate.of(int(hits.sum()), len(hits))
