"""Write all that one backend gives in a comparison, and all that the reference finds, into a recording."""

from samebits.archive import Writer
from samebits.comparison.findings import Checked
from samebits.comparison.preparing import Prepared
from samebits.comparison.results import SideResult
from samebits.execution.testbed import Testbed
from samebits.floats import dtype_option
from samebits.models.copying import tensor_digests
from samebits.recordings.format import (
    FORMAT,
    KIND,
    Manifest,
    StoredBatch,
    StoredProbe,
    StoredReference,
    StoredText,
    store_call,
)
from samebits.recordings.replay import phase_of
from samebits.tasks.driving import Batch, Output
from samebits.tasks.streams import Stream

_FEWEST_RUNS = 2
_REFERENCES_WITH_CALLS = 2


class Recorder:
    def __init__(self, testbed: Testbed, writer: Writer, judge_all: bool) -> None:
        self._testbed, self._writer, self.judge_all = testbed, writer, judge_all
        self._steps: list[StoredBatch] = []
        self._references: list[StoredReference] = []
        self._decoded: list[int] = []
        self.listening = True

    def ran(self, batch: Batch, output: Output) -> None:
        if not self.listening:
            return
        call, phase, start = batch.call, phase_of(batch.call), batch.samples[0]
        if phase == "decode":
            start = len(self._decoded)
            self._decoded += batch.samples
        stored = store_call(self._writer, call) if phase in ("call", "write") and not batch.prompts else None
        outputs, effects = map(self._writer.put_all, (output.leaves, output.effects))
        self._steps.append(StoredBatch(phase, start, call.samples, stored, outputs, effects))

    def checked(self, finding: Checked) -> None:
        if (envelope := finding.envelope) is None:
            return
        while envelope.runs < _FEWEST_RUNS and not self._testbed.backends[0].is_quantised:
            envelope.grow()
        truth, spread = map(self._writer.put_all, (envelope.truth.outputs | envelope.truth.effects, envelope.spread))
        call = store_call(self._writer, envelope.call) if len(self._references) < _REFERENCES_WITH_CALLS else None
        self._references.append(StoredReference(list(finding.errors)[: envelope.call.samples], truth, spread, call))

    def manifest(self, prepared: Prepared, side: SideResult, answer: str, probes: list[StoredProbe]) -> Manifest:
        model, backend, job, precision = self._testbed.model, self._testbed.backends[0], prepared.job, {}
        if "dtype" in backend.options:
            precision["dtype"] = dtype_option(backend.options["dtype"])
        if backend.options.get("tf32"):
            precision["tf32"] = "on"
        text = None
        if job.text and job.prompts:
            text = StoredText(
                job.text.kind,
                job.decoding.new_tokens,
                [encoded.prompt for encoded in job.prompts],
                [encoded.tokens for encoded in job.prompts],
                [encoded.choices for encoded in job.prompts],
                [[encoded.passage.start, encoded.passage.stop] for encoded in job.prompts],
            )
        return Manifest(
            KIND,
            FORMAT,
            model.name,
            list(model.classes),
            tensor_digests(model.module),
            self._testbed.environment(backend),
            precision,
            backend.traits,
            side,
            answer,
            self._steps,
            self._references,
            probes,
            text,
            (model.answer if text or not model.text else None) or "auto",
            prepared.task.name if isinstance(prepared.task, Stream) else None,
            self._decoded,
        )
