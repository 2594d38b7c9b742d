"""Judge recordings without their model.

Each was judged where it ran, on the samples that got the reference there. What is left is to see that they are of
one model, and that on the other samples they are no further apart than rounding took those.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.criteria.observed import Seen
from samebits.comparison.criteria.recorded import OTHER_MODEL, agrees
from samebits.comparison.findings import Doubt, Finding, Findings
from samebits.comparison.statistics import comparable
from samebits.recordings.format import Recording
from samebits.recordings.replay import RecordedExecutor
from samebits.reference.limits import ELEMENT_FACTOR


class _StoredEnvelope:
    """One recording's references."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.paths = next((list(each.truth) for each in recording.manifest.references), [])
        self._spreads: dict[str, dict[torch.Size, Tensor]] = defaultdict(dict)
        self._typical: dict[str, float] = defaultdict(float)
        self._relative: dict[str, float] = defaultdict(float)
        for reference in recording.manifest.references:
            with recording.reading():
                for path, stored in reference.spread.items():
                    self._add(path, recording.get(stored).double(), floats.real(recording.get(reference.truth[path])))

    def _add(self, path: str, spread: Tensor, truth: Tensor) -> None:
        size = truth.double().abs()
        if not (counted := size.isfinite() & (size > 0)).any():
            return
        self._typical[path] = max(self._typical[path], float(spread[counted].median()))
        self._relative[path] = max(self._relative[path], float((spread / size)[counted].median()))
        # A language model's references are of other logits at each step, so their places mean nothing.
        if spread.ndim > 1 and not self._recording.new_tokens:
            columns = spread.amax(0)
            self._spreads[path][columns.shape] = columns.maximum(self._spreads[path].get(columns.shape, columns))

    def reach(self, path: str, values: Tensor) -> Tensor:
        """How far rounding may have moved each element: as far as its column, or as elements of its size."""
        size = values.double().abs().nan_to_num(0, 0)
        if values.ndim > 1:
            size += size.mean(0) + 0.01 * size.median()
        usual = self._spreads[path].get(values.shape[1:], torch.tensor(self._typical[path], dtype=torch.float64))
        return ELEMENT_FACTOR * torch.maximum(usual, self._relative[path] * size)

    @cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """The reference and its row for each sample that has one."""
        manifest = self._recording.manifest
        references = [] if self._recording.new_tokens else manifest.references
        return {sample: (at, row) for at, each in enumerate(references) for row, sample in enumerate(each.samples)}

    def reference(self, sample: int) -> list[trees.Leaves]:
        """Its truth and its spread."""
        at, row = self.places[sample]
        reference = self._recording.manifest.references[at]
        return [
            {
                path: each[row] if each.shape[:1] == (len(reference.samples),) else each
                for path, each in self._recording.get_all(part).items()
            }
            for part in (reference.truth, reference.spread)
        ]


class StoredCriterion(Criterion):
    def __init__(self, executors: Mapping[str, RecordedExecutor], findings: Findings) -> None:
        super().__init__({label: executor.backend for label, executor in executors.items()}, findings)
        self._first = next(iter(executors))
        self._envelopes = {label: _StoredEnvelope(executor.recording) for label, executor in executors.items()}

    def judge(self, case: Case) -> Iterator[Finding]:
        first = case.seen.get(self._first)
        for label, second in case.seen.items():
            both = (self._first, label)
            if first is None or second is first or not all(map(self.findings.is_open, both)):
                continue
            if not comparable(first.outputs, second.outputs):
                yield Doubt(
                    label, "its outputs have other shapes than the first recording's: name MODEL to judge them."
                )
            elif not (first.by_answers or second.by_answers):
                samples = case.batch.samples[: case.batch.call.samples]
                yield from (Doubt(label, reason) for reason in [self._doubt(first, second, samples)] if reason)

    def _doubt(self, first: Seen, second: Seen, samples: Sequence[int]) -> str | None:
        ours, theirs = self._envelopes[first.side], self._envelopes[second.side]
        their_paths = dict(zip(second.outputs, theirs.paths, strict=False))
        effects = {path: path for path in first.effects.keys() & second.effects.keys()}
        one, other, apart = first.outputs | first.effects, second.outputs | second.effects, set()
        for path in (*first.outputs, *effects):
            values = floats.real(one[path])
            if floats.real(other[path]).shape != values.shape:
                apart |= set(samples)
            elif (gap := floats.distance(one[path], other[path])).any():
                beyond = gap > ours.reach(path, values) + theirs.reach(their_paths.get(path, path), values)
                rows = beyond.reshape(len(samples) if values.shape[:1] == (len(samples),) else 1, -1).any(1)
                apart |= {samples[row] for row in rows.expand(len(samples)).nonzero().flatten().tolist()}
        kinds = ("input",) * (first.writes_inputs and second.writes_inputs)
        kinds += ("buffer",) * (first.shows_buffers and second.shows_buffers)
        if lone := [path for path in first.effects.keys() ^ second.effects.keys() if path.startswith(kinds)]:
            return f"only one of the recordings changes {min(lone)}: name MODEL to judge them."
        alike = len({self.backends[seen.side].options.get("dtype") for seen in (first, second)}) == 1
        for sample in sorted(apart):
            if not (alike and sample in ours.places and sample in theirs.places):
                return (
                    f"the recordings differ on sample {sample} by more than rounding did on the samples with a "
                    "reference: name MODEL to judge it, or record both with --reference all."
                )
            if not agrees(theirs.reference(sample)[0], *ours.reference(sample)):
                return OTHER_MODEL
        return None
