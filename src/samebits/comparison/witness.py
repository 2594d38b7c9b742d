"""One backend during a comparison, and all that is known against it so far."""

import time
from collections.abc import Sequence

import torch

from samebits import floats, trees
from samebits.backends.backend import Backend
from samebits.comparison.criteria.rounding import Ruling, Seen
from samebits.comparison.results import Fault, SideResult
from samebits.errors import CannotRun, Crashed
from samebits.execution.lineup import Lineup
from samebits.execution.local import Side
from samebits.inputs.call import Call
from samebits.models.copying import tensor_digests
from samebits.results import Rate


class Witness:
    def __init__(self, backend: Backend, lineup: Lineup) -> None:
        self.backend, self._lineup = backend, lineup
        self._side: Side | None = None
        self.running = True
        self.dismissed = False
        """It turned out to be of another job, so how its outputs differ says nothing."""
        self.fault: Fault | None = None
        self.doubt: str | None = None
        self.repeatable: bool | None = None
        self.errors: dict[int, float] = {}
        self.right = self.labelled = 0
        self.by_answers = backend.options.get("dtype") == torch.int8

    def observe(self, call: Call, sizes: Sequence[int] | None, offset: int) -> Seen | None:
        """None once the backend has stopped working."""
        if not self.running:
            return None
        try:
            self._side = self._side or self._lineup.resumable(self._lineup.open(self.backend, call))
            start = time.monotonic()
            observation = self._side.observe(call, sizes)
            self._lineup.took(self.backend, time.monotonic() - start)
        except (CannotRun, Crashed) as error:
            self._lineup.check_input(call)
            self.running = False
            if isinstance(error, CannotRun):
                self.doubt = str(error)
            else:
                self.fault = self.fault or Fault(self.backend.label, "crash", f"a crash while running: {error}", offset)
            return None
        return self.seen(trees.leaves(observation.output), observation.effects)

    def seen(self, outputs: trees.Leaves, effects: trees.Leaves) -> Seen:
        traits = self.backend.traits
        return Seen(self.backend.label, outputs, effects, traits.writes_inputs, traits.declares_dtype, self.by_answers)

    def environment(self) -> dict[str, str]:
        return self._lineup.environment(self.backend)

    def weights(self) -> dict[str, str]:
        return tensor_digests(self._lineup.model.module)

    def hear(self, ruling: Ruling, samples: Sequence[int]) -> None:
        self.fault = self.fault or ruling.fault
        for sample, error in zip(samples, ruling.errors, strict=False):
            self.errors[sample] = max(error, self.errors.get(sample, 0.0))

    def result(self) -> SideResult:
        evidence = self._side.evidence() if self._side else None
        fault, doubt = self.fault, self.doubt or (evidence.fallback if evidence else None)
        # The backend's own word names the cause better than its errors do, and holds where no reference exists.
        if (
            evidence
            and evidence.lowered
            and not doubt
            and (fault is None or fault.kind in ("values", "precision", "dtype"))
        ):
            message = f"less precision than was asked for, {evidence.lowered.rstrip('.')}"
            fault = Fault(self.backend.label, "precision", message)
        if not (fault or doubt or self.errors):
            doubt = "no sample was checked against float64, as the comparison ended early."
        accuracy = Rate.of(self.right, self.labelled) if self.labelled else None
        return SideResult(self.backend.label, evidence, fault, doubt, self.errors, self.repeatable, accuracy)


def same_observation(first: Seen, second: Seen) -> bool:
    one, other = first.outputs | first.effects, second.outputs | second.effects
    return one.keys() == other.keys() and all(floats.same_bits(one[path], other[path]) for path in one)
