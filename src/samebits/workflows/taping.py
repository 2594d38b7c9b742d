"""A witness that writes all it sees, and all that the judge finds, into a recording."""

from collections.abc import Sequence

from samebits.archive import Writer
from samebits.backends.backend import Backend
from samebits.backends.recording import FORMAT, KIND, Manifest, Probe, Step, StoredReference, StoredText, store_call
from samebits.comparison.criteria.rounding import Ruling, Seen
from samebits.comparison.replay import phase_of
from samebits.comparison.results import SideResult
from samebits.comparison.witness import Witness
from samebits.execution.lineup import Lineup
from samebits.floats import dtype_option
from samebits.inputs.call import Call

_FEWEST_RUNS = 2
_REFERENCES_WITH_CALLS = 2


class TapingWitness(Witness):
    def __init__(self, backend: Backend, lineup: Lineup, writer: Writer) -> None:
        super().__init__(backend, lineup)
        self._writer = writer
        self.steps: dict[tuple[str, int], Step] = {}
        self.references: list[StoredReference] = []

    def observe(self, call: Call, sizes: Sequence[int] | None, offset: int) -> Seen | None:
        seen, phase = super().observe(call, sizes, offset), phase_of(call)
        if seen and (phase, offset) not in self.steps:
            stored = store_call(self._writer, call) if phase == "call" else None
            outputs, effects = map(self._writer.put_all, (seen.outputs, seen.effects))
            self.steps[phase, offset] = Step(phase, offset, call.samples, stored, outputs, effects)
        return seen

    def observe_untaped(self, call: Call, offset: int) -> Seen | None:
        return super().observe(call, None, offset)

    def hear(self, ruling: Ruling, samples: Sequence[int]) -> None:
        super().hear(ruling, samples)
        if envelope := ruling.envelope:
            while envelope.runs < _FEWEST_RUNS and not self.by_answers:
                envelope.grow()
            truth, spread = map(
                self._writer.put_all, (envelope.truth.outputs | envelope.truth.effects, envelope.spread)
            )
            call = store_call(self._writer, envelope.call) if len(self.references) < _REFERENCES_WITH_CALLS else None
            self.references.append(StoredReference(list(samples), truth, spread, call))

    def manifest(self, side: SideResult, answer: str, probes: list[Probe], text: StoredText | None) -> Manifest:
        model, options, precision = self._lineup.model, self.backend.options, {}
        if "dtype" in options:
            precision["dtype"] = dtype_option(options["dtype"])
        if options.get("tf32"):
            precision["tf32"] = "on"
        return Manifest(
            KIND,
            FORMAT,
            model.name,
            list(model.classes),
            self.weights(),
            self.environment(),
            precision,
            self.backend.traits,
            side,
            answer,
            list(self.steps.values()),
            self.references,
            probes,
            text,
        )
