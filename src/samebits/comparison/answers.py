"""Read each backend's answers with the task, and keep running totals of how they compare."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from samebits import trees
from samebits.comparison.intervals import AccuracyDrop
from samebits.inputs.call import Call
from samebits.results import Measure, Rate
from samebits.tasks.driving import Batch
from samebits.tasks.task import Agreement, Task
from samebits.tasks.tokens import KL, Divergence


class AnswerStatistics:
    """For one pair of backends. It keeps no output, except what a task needs of the whole set."""

    def __init__(self) -> None:
        self.flips: set[int] = set()
        self.margins, self.differences = array("d"), array("d")
        self.divergences: dict[int, Divergence] = {}
        self.prompt_kls: list[tuple[float, int]] = []
        """Each prompt's mean KL divergence under teacher forcing, and its number of steps."""
        self._answered = 0
        self._measures: dict[tuple[str, str], Measure] = {}
        self._held: list[tuple[Batch, trees.Leaves, trees.Leaves]] = []

    def add(self, task: Task, batch: Batch, first: trees.Leaves, second: trees.Leaves, again: bool = False) -> None:
        if task.whole_set:
            self._held.append((replace(batch, call=Call(), contents=batch.content_hashes()), first, second))
        else:
            self.count(task.compare(first, second, batch), batch.samples, again)

    def finish(self, task: Task) -> None:
        if not self._held:
            return
        batches, *sides = zip(*self._held, strict=True)
        self._held = []
        first, second = ({path: torch.cat([part[path] for part in parts]) for path in parts[0]} for parts in sides)
        samples = [sample for batch in batches for sample in batch.samples]
        whole = Batch(
            Call(),
            samples,
            prompts=[prompt for batch in batches for prompt in batch.prompts],
            contents=[content for batch in batches for content in batch.contents],
        )
        self.count(task.compare(first, second, whole), samples)

    def count(self, agreement: Agreement, samples: Sequence[int], again: bool = False) -> None:
        if agreement.changed is not None:
            self.flips |= {samples[row] for row in agreement.changed.nonzero().flatten().tolist()}
            self._answered += 0 if again else len(agreement.changed)
        if agreement.margins is not None and agreement.differences is not None:
            self.margins.extend(agreement.margins.tolist())
            self.differences.extend(agreement.differences.tolist())
        self.divergences |= {divergence.index: divergence for divergence in agreement.divergences}
        for measure in agreement.measures:
            if (measure.name, measure.kind) == (KL, "mean") and not again:
                self.prompt_kls.append((measure.value, measure.total))
            known = self._measures.get(key := (measure.name, measure.kind))
            self._measures[key] = known.merged(measure) if known else measure

    @property
    def measures(self) -> list[Measure]:
        return list(self._measures.values())

    def flip_rate(self, samples: int) -> Rate | None:
        """A discrete outcome can change where the task has no answer, and then counts among all `samples`."""
        total = self._answered or (samples if self.flips else 0)
        return Rate.of(len(self.flips), max(total, len(self.flips))) if total else None

    @property
    def at_risk(self) -> Rate | None:
        if not self.margins:
            return None
        reach = 2 * max(self.differences)
        return Rate.of(sum(margin <= reach for margin in self.margins) if reach else 0, len(self.margins))


class Accuracy:
    """For one backend."""

    def __init__(self) -> None:
        self._right = bytearray()
        self.unused_labels = False

    def add(self, task: Task, batch: Batch, outputs: trees.Leaves) -> None:
        right = task.correct(outputs, batch)
        if right is not None:
            self._right.extend(right.tolist())
        elif batch.call.labels is not None or any(encoded.prompt.answer for encoded in batch.prompts):
            self.unused_labels = True

    @property
    def rate(self) -> Rate | None:
        return Rate.of(sum(self._right), len(self._right)) if self._right else None

    def drop_to(self, other: "Accuracy") -> AccuracyDrop | None:
        """None unless both answered the same labelled samples."""
        if not self._right or len(self._right) != len(other._right):
            return None
        pairs = Counter(zip(self._right, other._right, strict=True))
        return AccuracyDrop(len(self._right), pairs[1, 0], pairs[0, 1])


class Structures:
    """The containers in which the model returns its outputs, which a backend may have lost."""

    def __init__(self, run_model: Callable[[Call], Any]) -> None:
        self._run_model = run_model
        self._templates: dict[object, Any] = {}

    def around(self, call: Call, outputs: trees.Leaves) -> Any:
        """With None in place of an output that a file lacks."""
        if (key := (call.form, call.samples)) not in self._templates:
            self._templates[key] = self._run_model(call)
        paths = list(trees.leaves(template := self._templates[key]))
        return trees.rebuild(template, map(trees.align(outputs, paths).get, paths))
