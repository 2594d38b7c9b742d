"""Judge backends that were asked for the same precision against one reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from samebits import floats, trees
from samebits.comparison.criteria import overflow
from samebits.comparison.criteria.form import malformed
from samebits.comparison.criteria.observed import Seen
from samebits.comparison.criteria.systematic import SystematicErrors
from samebits.comparison.criteria.values import wrong_values
from samebits.comparison.results import Fault
from samebits.inputs.call import Call
from samebits.reference.envelope import Envelope
from samebits.reference.model import NoReference, Reference, Truth, close

RANDOM = (
    "the model gives other outputs from run to run: call model.eval(), and take randomness "
    "out of its forward pass. If it keeps state, set answer (--answer) to stream."
)
_ZEROED_PADDING = (
    "zeros at nn.TransformerEncoder's padded positions, from its fast path, where another backend computes values. "
    "Mask those positions, or pass enable_nested_tensor=False"
)
_RUNS_BEFORE_DOUBTING_ROWS = 6


@dataclass(frozen=True)
class Ruling:
    fault: Fault | None = None
    errors: list[float] = field(default_factory=list)
    """The largest absolute error of each sample judged."""
    envelope: Envelope | None = None
    only_padding: bool = False
    """The fault is only that padded positions are zero, which is none if every backend has it."""
    stepped: list[int] = field(default_factory=list)
    """The samples with a count, order, index, sign or step other than float64's, which a tie or threshold explains."""


class ReferenceJudge:
    def __init__(self, reference: Reference, seed: int) -> None:
        self.reference, self._seed = reference, seed
        self.splittable = True
        """Whether a sample's outputs are the same without its batch neighbours."""
        self.lost_input_writes = False
        self._known_repeatable = False
        self._systematic = SystematicErrors(reference, seed)

    def rule(self, call: Call, seen: list[Seen], rows: list[int] | None, samples: Sequence[int]) -> list[Ruling]:
        """Judge the given rows, or the whole call. `samples` are the indices of the call's samples."""
        if rows is not None and self.splittable and (rulings := self._rule_rows(call, seen, rows, samples)):
            return rulings
        envelope = self._envelope(call)
        return self._rule_all(seen, envelope, samples)

    def require_repeatable(self, call: Call, truth: Truth | None = None) -> None:
        if not self._known_repeatable and not self.reference.is_repeatable(call, truth or self.reference.truth(call)):
            raise NoReference(RANDOM)
        self._known_repeatable = True

    def _envelope(self, call: Call) -> Envelope:
        state = torch.get_rng_state()
        truth = self.reference.truth(call)
        if not torch.equal(state, torch.get_rng_state()):
            self.require_repeatable(call, truth)
        return Envelope(self.reference, call, truth, self._seed)

    def _rule_rows(self, call: Call, seen: list[Seen], rows: list[int], samples: Sequence[int]) -> list[Ruling] | None:
        """None if the rows cannot be judged without their neighbours."""
        part = call.take(rows)
        try:
            envelope = self._envelope(part)
        except NoReference:
            self.splittable = False
            return None
        truth = envelope.truth
        parts = [replace(each, outputs=_take(each.outputs, rows)) for each in seen]
        self.splittable = not truth.effects and all(each.shape[:1] == (len(rows),) for each in truth.outputs.values())
        if self.splittable and not all(self._passes_early(each, envelope) for each in parts):
            whole = self.reference.truth(call).outputs
            self.splittable = whole.keys() == truth.outputs.keys() and all(
                whole[path].shape[:1] == (call.rows,) and close(whole[path][rows], truth.outputs[path])
                for path in whole
            )
        if not self.splittable:
            return None
        return self._rule_all(parts, envelope, [samples[row] for row in rows])

    def _passes_early(self, seen: Seen, envelope: Envelope) -> bool:
        outputs = trees.align(seen.outputs, envelope.truth.outputs)
        if malformed(seen, outputs, envelope.truth, [0]):
            return False
        return seen.by_answers or envelope.settle(outputs, _RUNS_BEFORE_DOUBTING_ROWS).ratio <= 1

    def _rule_all(self, seen: list[Seen], envelope: Envelope, samples: Sequence[int]) -> list[Ruling]:
        call = envelope.call
        if lost := self.reference.lost_in_cast(call):
            uncast = Envelope(self.reference.uncast, call, self.reference.uncast.truth(call), self._seed)
            if overflow.is_harmed(envelope.truth.outputs, uncast.truth):
                return [self._rule_after_overflow(side, envelope.truth, uncast, lost, samples) for side in seen]
        return [self._rule(side, envelope, samples) for side in seen]

    def _rule_after_overflow(
        self, seen: Seen, cast: Truth, uncast: Envelope, lost: tuple[str, float], samples: Sequence[int]
    ) -> Ruling:
        """The cast ruins the model's outputs, so they are no standard. A backend may have kept the value wider."""
        outputs = trees.align(seen.outputs, cast.outputs)
        if fault := overflow.cast_fault(seen.side, outputs, cast, uncast.truth, lost, samples):
            return Ruling(fault, _sample_errors(outputs, uncast.truth, len(samples)), uncast)
        return self._rule_against(replace(seen, any_float_type=True), uncast, samples)

    def _rule(self, seen: Seen, envelope: Envelope, samples: Sequence[int]) -> Ruling:
        call, ruling = envelope.call, self._rule_against(seen, envelope, samples)
        if ruling.fault is None and not (ruling.stepped or seen.by_answers):
            outputs = trees.align(seen.outputs, envelope.truth.outputs)
            return replace(ruling, fault=self._systematic.add(seen.side, outputs, envelope))
        if ruling.fault is None or not ruling.errors or (zeroed := self.reference.with_zeroed_padding) is None:
            return ruling
        other = self._rule_against(seen, Envelope(zeroed, call, zeroed.truth(call), self._seed), samples)
        if other.fault is None:
            return replace(
                other, fault=replace(ruling.fault, kind="values", message=_ZEROED_PADDING), only_padding=True
            )
        return other if other.errors and max(other.errors) < max(ruling.errors) else ruling

    def _rule_against(self, seen: Seen, envelope: Envelope, samples: Sequence[int]) -> Ruling:
        truth = envelope.truth
        outputs = trees.align(seen.outputs, truth.outputs)
        fault = malformed(seen, outputs, truth, samples)
        if fault is None or fault.kind == "nonfinite":
            fault = overflow.result_fault(seen.side, outputs, envelope, samples) or fault
        if fault is None and not seen.by_answers and (excess := envelope.settle(outputs)).ratio > 1:
            fault = wrong_values(seen.side, outputs, envelope, excess, samples)
        fault = fault or self._side_effect(seen, envelope)
        if fault is not None:
            self.require_repeatable(envelope.call, truth if envelope.reference is self.reference else None)
        measurable = fault is None or fault.kind not in ("shape", "dtype")
        errors = _sample_errors(outputs, truth, len(samples)) if measurable else []
        stepped = [] if fault or seen.by_answers else _stepped_samples(envelope.stepped(outputs), samples)
        return Ruling(fault, errors, envelope, stepped=stepped)

    def _side_effect(self, seen: Seen, envelope: Envelope) -> Fault | None:
        truth, left = envelope.truth, {}
        for path in sorted((truth.effects.keys() | seen.effects.keys()) & truth.initial.keys()):
            if path.startswith("input") and not seen.writes_inputs:
                self.lost_input_writes = True
                continue
            if path.startswith("buffer") and not seen.shows_buffers:
                continue
            left[path] = seen.effects.get(path, truth.initial[path])
            if path not in truth.effects or left[path].shape != truth.effects[path].shape:
                return Fault(
                    seen.side, "side effect", f"a side effect: it changes {path} as the model does not", None, path
                )
        if (excess := envelope.settle(left)).ratio <= 1:
            return None
        how = "leaves other values in" if excess.path in seen.effects else "does not update"
        return Fault(seen.side, "side effect", f"a side effect: it {how} {excess.path}", None, excess.path)


def _take(outputs: trees.Leaves, rows: list[int]) -> trees.Leaves:
    return {path: values[rows] for path, values in outputs.items()}


def _stepped_samples(masks: trees.Leaves, samples: Sequence[int]) -> list[int]:
    stepped = torch.zeros(len(samples), dtype=torch.bool)
    for mask in masks.values():
        stepped |= mask.reshape(len(samples) if mask.shape[:1] == (len(samples),) else 1, -1).any(1)
    return [samples[row] for row in stepped.nonzero().flatten().tolist()]


def _sample_errors(outputs: trees.Leaves, truth: Truth, samples: int) -> list[float]:
    worst = torch.zeros(samples, dtype=torch.float64)
    for path, got in outputs.items():
        if got.numel() and path in truth.outputs and got.shape == truth.outputs[path].shape:
            error = floats.distance(got, truth.outputs[path])
            worst = worst.maximum(error.reshape(samples if got.shape[:1] == (samples,) else 1, -1).amax(1))
    return worst.tolist()
