"""The comparison loop: the task drives the backends, criteria judge their outputs, and the findings make the result."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.answers import Accuracy, AnswerStatistics, Structures
from samebits.comparison.changes import Circumstances, changes
from samebits.comparison.cost import Cost, NoiseStatistics
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.criteria.finite import FiniteCriterion, nonfinite_rows
from samebits.comparison.criteria.gross import GrossCriterion
from samebits.comparison.criteria.late_state import LateStateCriterion
from samebits.comparison.criteria.module_runtime import ModuleRuntimeCriterion
from samebits.comparison.criteria.observed import Seen
from samebits.comparison.criteria.overwriting import OverwritingCriterion
from samebits.comparison.criteria.recorded import RecordingCriterion, recorded_result
from samebits.comparison.criteria.rounding import RoundingCriterion
from samebits.comparison.criteria.runtime import RuntimeCriterion
from samebits.comparison.criteria.soundness import SoundnessCriterion
from samebits.comparison.criteria.stored import StoredCriterion
from samebits.comparison.findings import Checked, Finding, Findings, Void
from samebits.comparison.formats import read_formats
from samebits.comparison.preparing import Prepared
from samebits.comparison.results import Comparison, Pair, SideResult
from samebits.comparison.sides import RunningSides
from samebits.comparison.statistics import PairStatistics, comparable
from samebits.execution.testbed import Testbed
from samebits.models.copying import tensor_digests
from samebits.recordings.stand_in import Absent
from samebits.tasks.driving import Batch, Output, Outputs, ToAnswer, ToJudge
from samebits.tasks.generation import Generation
from samebits.tasks.plain import NoAnswer
from samebits.tasks.retrieval import COSINE
from samebits.tasks.table import Unknown, settled
from samebits.tasks.tokens import Tokens

_STEP = 0.05
"""The relative difference from which two backends have not taken the same step."""


class Listener(Protocol):
    """Hears all that happens in a comparison, to record it."""

    judge_all: bool
    """Whether every sample is to get the reference."""

    def ran(self, batch: Batch, output: Output) -> None: ...

    def checked(self, finding: Checked) -> None: ...


class ComparisonLoop:
    def __init__(self, testbed: Testbed, prepared: Prepared, listener: Listener | None = None) -> None:
        self._testbed, self._prepared, self._listener = testbed, prepared, listener
        self.task, self.samples = prepared.task.answering, 0
        self._findings, self._notes = Findings(), list[str]()
        recordings, holding, model = prepared.recordings, prepared.holding, testbed.model
        head = next(prepared.job.batches)
        self._job = replace(prepared.job, batches=itertools.chain([head], prepared.job.batches))
        formats = read_formats(testbed, head.call)
        self.sides = RunningSides(testbed, recordings, holding, self._findings, listener.ran if listener else None)
        self._first, *others = self.sides.labels
        self._distances = {label: PairStatistics() for label in others}
        self._answers = {label: AnswerStatistics() for label in others}
        self._noise = {label: NoiseStatistics() for label in others}
        self._accuracy = {label: Accuracy() for label in self.sides.labels}
        self._structures = Structures(lambda call: testbed.check_input(call, holding))

        shared = self.sides.backends, self._findings
        self._has_model = not isinstance(model.module, Absent)
        judge_all = bool(listener and listener.judge_all)
        rounding = RoundingCriterion(*shared, model, holding, testbed.seed, judge_all) if self._has_model else None
        self._finite, recorded = FiniteCriterion(*shared), RecordingCriterion(recordings, self._findings, rounding)
        self._criteria: list[Criterion] = [
            rounding or StoredCriterion(recordings, self._findings),
            recorded,
            OverwritingCriterion(*shared),
            LateStateCriterion(*shared),
            self._finite,
            ModuleRuntimeCriterion(*shared, model, formats.opened),
            RuntimeCriterion(*shared, model, holding, testbed.seed, self.sides.evidence),
        ]
        if self._has_model:
            self._criteria.append(SoundnessCriterion(*shared, model, formats.opened))
            self._criteria.append(GrossCriterion(*shared, model, holding, formats.opened))
        self._add(formats.findings)
        if recordings:
            first = next(iter(recordings.values())).recording
            self._weights = tensor_digests(model.module) if self._has_model else first.manifest.weights
            self._add(recorded.opening(self._weights))

    def run(self) -> None:
        for event in self._prepared.task.drive(self._job, self.sides):
            if isinstance(event, str):
                self._notes.append(event)
            elif event.outputs and isinstance(event, ToAnswer):
                self._answer(event)
            elif event.outputs and isinstance(event, ToJudge):
                self.judge(event)
                self.samples = max(self.samples, event.batch.samples[-1] + 1)

    def _add(self, findings: Iterable[Finding | str]) -> None:
        for finding in findings:
            if isinstance(finding, str):
                self._notes.append(finding)
                continue
            self._findings.add(finding)
            if self._listener and isinstance(finding, Checked):
                self._listener.checked(finding)

    def _partial(self, outputs: Outputs) -> set[str]:
        """The files that lack some of the model's outputs, though none that the task needs."""
        whole = outputs[self.sides.namer(outputs)].leaves
        needed = set(self.task.required(whole) if whole else ())
        able = (label for label in outputs if self.sides.backends[label].traits.may_omit_outputs)
        return {label for label in able if needed <= outputs[label].leaves.keys()}

    def _pair(self, outputs: Outputs, first: str, second: str) -> tuple[trees.Leaves, trees.Leaves]:
        """Two backends' outputs, without those that one of them may lack and does."""
        one, other, partial = outputs[first].leaves, outputs[second].leaves, self._partial(outputs)
        return (
            {path: values for path, values in one.items() if path in other or second not in partial},
            {path: values for path, values in other.items() if path in one or first not in partial},
        )

    def _answer(self, event: ToAnswer) -> None:
        batch, outputs, namer = event.batch, event.outputs, self.sides.namer(event.outputs)
        if not self.samples:
            self.task = settled(self.task, outputs[namer].leaves, batch)
        task = self.task
        usable = [label for label in outputs if comparable(*self._pair(outputs, namer, label), task.any_shape)]
        cache: dict[object, trees.Leaves] = {}

        def read(label: str, leaves: trees.Leaves) -> trees.Leaves:
            if (key := (label, *leaves)) not in cache:
                cache[key] = task.read(leaves, batch, partial(self._structures.around, batch.call, leaves))
            return cache[key]

        for label in usable if outputs[namer].leaves else ():
            if not event.again:
                self._accuracy[label].add(task, batch, read(label, outputs[label].leaves))
            if label != self._first and self._first in usable:
                first, second = self._pair(outputs, self._first, label)
                self._answers[label].add(task, batch, read(self._first, first), read(label, second), event.again)
                if self._is_quantised(label) and not (task.any_shape or isinstance(task, Generation)):
                    self._noise[label].add(first, second, batch.rows(first))
                self.sides.changed |= self._answers[label].flips.intersection(batch.samples)

    def _is_quantised(self, label: str) -> bool:
        """Whether either side of that backend's pair is."""
        return any(self.sides.backends[side].is_quantised for side in (self._first, label))

    def judge(self, event: ToJudge) -> None:
        batch, outputs, partial = event.batch, event.outputs, self._partial(event.outputs)
        rows = min(batch.rows(output.leaves) for output in outputs.values())
        notable = torch.tensor([sample in self.sides.changed for sample in batch.samples])
        notable = notable if len(notable) == rows else notable.any(0, keepdim=True)
        for output in outputs.values():
            notable |= nonfinite_rows(output.leaves, rows)
        case = Case(
            batch,
            {label: self._seen(label, output, label in partial) for label, output in outputs.items()},
            {
                label: self._seen(label, output.again, label in partial)
                for label, output in outputs.items()
                if output.again
            },
            {label: output.overwritten for label, output in outputs.items()},
            self._gaps(outputs, rows),
            notable,
            self.task,
            event.in_full or ToAnswer(batch, outputs),
            event.stage,
        )
        for criterion in self._criteria:
            self._add(criterion.judge(case))
        if isinstance(self.task, NoAnswer) and self.task.assumed:
            self._count_discrete(case)

    def _count_discrete(self, case: Case) -> None:
        """Where no task says what matters, another count, order or sign is a changed answer."""
        for (first, label), gaps in case.gaps.items():
            if first == self._first and self._findings.is_open(first) and self._findings.is_open(label):
                stepped = self._findings.stepped(first) | self._findings.stepped(label)
                apart = zip(case.batch.samples, gaps.tolist(), strict=False)
                flips = {sample for sample, gap in apart if gap == math.inf or (sample in stepped and gap > _STEP)}
                self._answers[label].flips |= flips

    def _seen(self, label: str, output: Output, partial: bool) -> Seen:
        backend = self.sides.backends[label]
        traits = backend.traits
        return Seen(
            label,
            output.leaves,
            output.effects,
            writes_inputs=traits.writes_inputs,
            any_float_type=traits.declares_dtype,
            by_answers=backend.is_quantised,
            partial=partial,
            shows_buffers=traits.shows_buffers,
        )

    def _gaps(self, outputs: Outputs, rows: int) -> Mapping[tuple[str, str], Tensor]:
        """Each backend against the first, and against the first of its own precision, whose noise hides less."""
        gaps, leaders = {}, dict[object, str]()
        for label in outputs:
            leader = leaders.setdefault(
                self.sides.backends[label].options.get("dtype") or self._testbed.model.dtype, label
            )
            for first in dict.fromkeys(first for first in (self._first, leader) if first != label and first in outputs):
                statistics = self._distances[label] if first == self._first else PairStatistics()
                traits = [self.sides.backends[side].traits for side in (first, label)]
                gap = statistics.add_outputs(*self._pair(outputs, first, label), rows)
                gaps[first, label] = gap.maximum(statistics.add_effects(outputs[first], outputs[label], traits))
        return gaps

    def results(self) -> dict[str, SideResult]:
        """Close the comparison, and give each backend's result."""
        for criterion in self._criteria:
            self._add(criterion.conclude())
        self._criteria = []
        repeatable = dict[str, bool | None](self.sides.repeatable)
        for label, executor in self._prepared.recordings.items():
            repeatable[label] = recorded_result(executor.recording).repeatable
        return {
            label: self._findings.result(
                label,
                self.sides.evidence(label),
                repeatable.get(label),
                accuracy.rate,
                self.sides.backends[label].format,
            )
            for label, accuracy in self._accuracy.items()
        }

    def result(self) -> Comparison:
        sides = self.results()
        pairs = [self._pair_result(sides[self._first], sides[label]) for label in self._answers]
        answer = None if isinstance(self.task, Unknown | NoAnswer) else self.task.name
        notes = list(dict.fromkeys([*self._opening_notes(sides), *self._notes]))
        return Comparison(
            self._testbed.model.name, self.samples, answer, pairs, sorted(self._finite.nan_samples), notes
        )

    def _pair_result(self, first: SideResult, second: SideResult) -> Pair:
        label, quantised = second.label, self._is_quantised(second.label)
        distances, answers, noise = self._distances[label], self._answers[label], self._noise[label]
        drop = self._accuracy[first.label].drop_to(self._accuracy[label])
        if any(self._findings.first(Void, side.label) for side in (first, second)):
            distances, answers, noise, drop = PairStatistics(), AnswerStatistics(), NoiseStatistics(), None
        answers.finish(self.task)
        measures, apart = answers.measures, distances.distances
        recorded = {first.label, second.label} & self._prepared.recordings.keys()
        return Pair(
            first,
            second,
            distances.identical,
            sorted(answers.flips),
            answers.flip_rate(self.samples),
            None if quantised else answers.at_risk,
            replace(apart, max_ulps=None, median_ulps=None) if apart and quantised else apart,
            list(answers.margins),
            list(answers.differences),
            next((measure.value for measure in measures if measure.name == COSINE), None),
            Tokens.of(measures, [answers.divergences[sample] for sample in sorted(answers.divergences)]),
            changes(self._circumstances(first), self._circumstances(second)) if recorded else [],
            measures=measures,
            cost=Cost.of(answers, noise, drop),
        )

    def _circumstances(self, side: SideResult) -> Circumstances:
        if executor := self._prepared.recordings.get(side.label):
            manifest = executor.recording.manifest
            return Circumstances(recorded_result(executor.recording), manifest.environment, manifest.weights)
        return Circumstances(side, self._testbed.environment(self.sides.backends[side.label]), self._weights)

    def _opening_notes(self, sides: Mapping[str, SideResult]) -> Iterable[str]:
        model, prompts = self._testbed.model, self._prepared.job.prompts
        if prompts and self._has_model:
            yield f"The weights were loaded as {floats.dtype_name(model.dtype or torch.float32)}."
        if cut := sum(encoded.truncated for encoded in prompts):
            yield f"{cut:,} of {len(prompts):,} texts were cut at the model's own limit, as it does when it serves."
        yield from filter(None, [model.caveat])
        judged = max(sum(sample < self.samples for sample in side.errors) for side in sides.values())
        if 0 < judged < self.samples:
            which = "those that differed most, the changed ones and a random few"
            if all(map(self._is_quantised, self._answers)):
                which = "those that differed most"
            if len(sides) == 1 or not self._has_model:
                which = "those that were chosen for the recording"
            yield f"The float64 reference ran on {judged:,} of {self.samples:,} samples: {which}."
        for executor in self._prepared.recordings.values():
            if self.samples < (held := executor.recording.samples) and all(map(self.sides.is_running, sides)):
                yield f"Only the first {self.samples:,} of {held:,} samples in {executor.recording} were compared."
        if self.task.assumed and self.task.description and not model.classes:
            yield f"The answer is taken to be {self.task.description}; set answer (--answer) if it is not."
        if all(accuracy.unused_labels and not accuracy.rate for accuracy in self._accuracy.values()):
            yield "The labels gave no accuracy, as they do not have the form of the model's answer."
        for label, side in sides.items():
            if side.repeatable is False and not side.doubt:
                yield f"{label} gave other bits when it ran the same call again."
            yield from side.evidence.notes if side.evidence else ()
        yield from self.sides.renamed
        yield from self._testbed.unresumed
