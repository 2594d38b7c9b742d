"""What a recording brings to a comparison: its own findings, and the chance that it is of another model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from samebits import floats, trees
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.criteria.rounding import RoundingCriterion
from samebits.comparison.findings import Answered, Checked, Doubt, Finding, Findings, NotCheckable, Void
from samebits.comparison.results import Fault, SideResult
from samebits.inputs.call import Call
from samebits.recordings.format import Recording
from samebits.recordings.replay import OTHER_BATCHES, RecordedExecutor, other_weights
from samebits.reference.model import NoReference, Reference

OTHER_MODEL = (
    "it was recorded with the same weights but another model, whose float64 run gave other outputs: "
    "use the same code, or record again."
)


def recorded_result(recording: Recording) -> SideResult:
    """How its backend was judged where it ran."""
    return recording.parse(SideResult, recording.manifest.side)


class RecordingCriterion(Criterion):
    def __init__(
        self, executors: Mapping[str, RecordedExecutor], findings: Findings, rounding: RoundingCriterion | None
    ) -> None:
        super().__init__({label: executor.backend for label, executor in executors.items()}, findings)
        self._executors, self._rounding = executors, rounding
        self._then = {label: recorded_result(executor.recording) for label, executor in executors.items()}
        self._unquestioned = {label for label, then in self._then.items() if not then.fault}

    def opening(self, weights: dict[str, str]) -> Iterator[Finding]:
        """Before the first batch. `weights` are the digests that each recording should have."""
        for label, then in self._then.items():
            if how := other_weights(self._executors[label].recording.manifest.weights, weights):
                yield Void(label, f"it was recorded with other weights ({how}): use the same, or record again.")
            if then.fault:
                yield replace(then.fault, side=label)
            if then.doubt:
                yield Doubt(label, then.doubt)
            for question, answer in then.questions.items():
                if answer.status != "failed":
                    yield (Answered if answer.status == "answered" else NotCheckable)(label, question, answer.detail)

    def judge(self, case: Case) -> Iterator[Finding]:
        """A recording passed where it was made, so a fault here may only mean that the model is not the same."""
        for label in sorted(self._unquestioned):
            if self._rounding and self.findings.first(Fault, label):
                self._unquestioned.remove(label)
                reference = self._rounding.judge_of(label, case.batch.call).reference
                if not _references_hold(self._executors[label].recording, reference, case.batch.call):
                    yield Void(label, OTHER_MODEL)
                elif self._executors[label].rebatched:
                    yield Void(label, OTHER_BATCHES)

    def conclude(self) -> Iterator[Finding | str]:
        for label, executor in self._executors.items():
            errors = self._then[label].errors
            reached = math.inf if executor.recording.manifest.stream and executor.reached else executor.reached
            yield Checked(label, {sample: error for sample, error in errors.items() if sample < reached})


def _references_hold(recording: Recording, reference: Reference, example: Call) -> bool:
    """Whether this model's float64 run gives what the recorded one gave."""
    for stored in recording.manifest.references:
        if stored.call is None:
            continue
        call = recording.read_call(stored.call)
        if example.procedure:
            call = replace(call, kwargs={"procedure": example.procedure, **call.kwargs})
        try:
            truth = reference.truth(call)
        except NoReference:
            return False
        if not agrees(truth.outputs | truth.effects, *map(recording.get_all, (stored.truth, stored.spread))):
            return False
    return True


def agrees(found: trees.Leaves, truth: trees.Leaves, spread: trees.Leaves) -> bool:
    """Whether two float64 runs are closer than one rounding of the working precision could tell."""
    found = trees.align(found, truth)
    return found.keys() == truth.keys() == spread.keys() and all(
        floats.real(found[path]).shape == floats.real(values).shape == spread[path].shape
        and bool((floats.distance(found[path], values) <= spread[path]).all())
        for path, values in truth.items()
    )
