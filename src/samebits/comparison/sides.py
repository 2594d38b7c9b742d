"""The backends of one comparison, as tasks drive them. One that fails drops out, and the others go on."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from samebits import floats, progress, trees
from samebits.backends.backend import Backend
from samebits.backends.runner import Evidence
from samebits.comparison.findings import Doubt, Findings, Void
from samebits.comparison.results import Fault
from samebits.errors import CannotRun, Crashed
from samebits.execution.executor import Executor
from samebits.execution.testbed import Testbed
from samebits.models.weights import Holding
from samebits.recordings.replay import Ended, Mismatch, RecordedExecutor
from samebits.tasks.driving import Batch, Output, Outputs


class RunningSides:
    def __init__(
        self,
        testbed: Testbed,
        recordings: dict[str, RecordedExecutor],
        holding: Holding,
        findings: Findings,
        on_output: Callable[[Batch, Output], None] | None = None,
    ) -> None:
        self._testbed, self._holding, self._findings, self._on_output = testbed, holding, findings, on_output
        self._executors: dict[str, Executor] = dict(recordings)
        self.backends: dict[str, Backend] = {
            backend.label: recordings[backend.label].backend if backend.is_recording else backend
            for backend in testbed.backends
        }
        self.labels, self.recorded = list(self.backends), list(recordings)
        self.caching = [label for label, backend in self.backends.items() if backend.traits.keeps_cache]
        self.changed: set[int] = set()
        self.repeatable: dict[str, bool] = {}
        self.renamed: dict[str, None] = {}
        """Notes on outputs that were matched although their names differ."""
        self._stopped: set[str] = set()

    def is_running(self, label: str) -> bool:
        return label not in self._stopped and not self._findings.first(Void, label)

    def evidence(self, label: str) -> Evidence | None:
        return self._executors[label].evidence() if label in self._executors else None

    def ahead(
        self, batches: Iterable[Batch], title: str, total: int | None, first: int | None = None
    ) -> Iterator[Batch]:
        with progress.task(title if self.labels[1:] else "Recording", total) as advance:
            for batch in self._testbed.ahead(batches, lambda batch: (batch.call, batch.sizes), first):
                yield batch
                advance(len(batch.samples))
                # A backend whose recording has dropped out has nothing left to be compared with.
                if sum(map(self.is_running, self.labels)) <= (not all(map(self.is_running, self.recorded))):
                    return

    def run(self, batch: Batch, only: Collection[str] | None = None, twice: bool = False) -> Outputs:
        outputs: Outputs = {}
        for label in self.labels if only is None else only:
            if (output := self._observe(label, batch)) is None:
                continue
            if self._on_output:
                self._on_output(batch, output)
            if twice and (again := self._observe(label, batch)):
                self.repeatable[label] = _same_bits(output, again)
                output = output if self.repeatable[label] else replace(output, again=again)
            outputs[label] = output
        return self.aligned(outputs)

    def namer(self, outputs: Outputs) -> str:
        """The backend whose outputs have the model's own structure, as far as one can tell."""
        return max(outputs, key=lambda label: (self.backends[label].traits.shows_buffers, len(outputs[label].leaves)))

    def aligned(self, outputs: Outputs) -> Outputs:
        paths = list(outputs[self.namer(outputs)].leaves) if outputs else []
        found = {label: output.map(lambda leaves: trees.align(leaves, paths)) for label, output in outputs.items()}
        for label, output in outputs.items():
            sources = {id(values): path.rpartition(".")[2] for path, values in output.leaves.items()}
            for path, values in (
                found[label].leaves.items() if found[label].leaves.keys() != output.leaves.keys() else ()
            ):
                names = sources[id(values)], path.rpartition(".")[2]
                if names[0] != names[1] and all(name and not name.isdecimal() for name in names):
                    self.renamed[f"The output {names[0]!r} of {label} was taken for {names[1]!r}, by its place."] = None
        return found

    def _observe(self, label: str, batch: Batch) -> Output | None:
        if not self.is_running(label):
            return None
        backend, testbed = self.backends[label], self._testbed
        try:
            if label not in self._executors:
                self._executors[label] = testbed.resumable(testbed.open(backend, batch.call, self._holding))
            started = time.monotonic()
            output = self._executors[label].observe(batch.call, batch.sizes, batch.samples)
            testbed.took(backend, time.monotonic() - started)
            return output
        except Mismatch as reason:
            # A recording whose backend failed has ended for that reason, which stands.
            if not isinstance(reason, Ended) or self._findings.is_open(label):
                self._findings.add(Void(label, str(reason)))
        except CannotRun as reason:
            testbed.check_input(batch.call, self._holding)
            self._findings.add(Doubt(label, str(reason)))
        except Crashed as error:
            testbed.check_input(batch.call, self._holding)
            self._findings.add(Fault(label, "crash", f"a crash while running: {error}", batch.samples[0]))
        self._stopped.add(label)
        return None


def _same_bits(first: Output, second: Output) -> bool:
    one, other = first.leaves | first.effects, second.leaves | second.effects
    return one.keys() == other.keys() and all(floats.same_bits(one[path], other[path]) for path in one)
