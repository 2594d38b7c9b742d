"""Judge backends that were asked for the same precision against one reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.results import Fault
from samebits.inputs.call import Call
from samebits.reference.envelope import Envelope, Excess
from samebits.reference.model import NoReference, Reference, Truth, close

RANDOM = (
    "the model gives other outputs from run to run: call model.eval(), and take randomness "
    "and state other than buffers out of its forward pass."
)
_ZEROED_PADDING = (
    "zeros at nn.TransformerEncoder's padded positions, from its fast path, where another backend computes values. "
    "Mask those positions, or pass enable_nested_tensor=False"
)
_RUNS_BEFORE_DOUBTING_ROWS = 6
_FEWEST_FOR_A_PATTERN = 4


@dataclass(frozen=True)
class Seen:
    """What one backend gave for one call."""

    side: str
    outputs: trees.Leaves
    effects: trees.Leaves
    writes_inputs: bool = True
    any_float_type: bool = False
    """It declares its precision, and may return any floating-point type."""
    by_answers: bool = False
    """It is quantised, so rounding does not bound its values."""


@dataclass(frozen=True)
class Ruling:
    fault: Fault | None = None
    errors: list[float] = field(default_factory=list)
    """The largest absolute error of each sample judged."""
    envelope: Envelope | None = None
    only_padding: bool = False
    """The fault is only that padded positions are zero, which is none if every backend has it."""


class Judge:
    def __init__(self, reference: Reference, seed: int) -> None:
        self.reference, self._seed = reference, seed
        self.splittable = True
        """Whether a sample's outputs are the same without its batch neighbours."""
        self.lost_input_writes = False
        self._known_repeatable = False

    def rule(self, call: Call, seen: list[Seen], rows: list[int] | None, samples: Sequence[int]) -> list[Ruling]:
        """Judge the given rows, or the whole call. `samples` are the indices of the call's samples."""
        if rows is not None and self.splittable and (rulings := self._rule_rows(call, seen, rows, samples)):
            return rulings
        envelope = self._envelope(call)
        return [self._rule(each, envelope, call, samples) for each in seen]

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
        return [self._rule(each, envelope, part, [samples[row] for row in rows]) for each in parts]

    def _passes_early(self, seen: Seen, envelope: Envelope) -> bool:
        outputs = trees.align(seen.outputs, envelope.truth.outputs)
        if _malformed(seen, outputs, envelope.truth, [0]):
            return False
        return seen.by_answers or envelope.settle(outputs, _RUNS_BEFORE_DOUBTING_ROWS).ratio <= 1

    def _rule(self, seen: Seen, envelope: Envelope, call: Call, samples: Sequence[int]) -> Ruling:
        ruling = self._rule_against(seen, envelope, call, samples)
        if ruling.fault is None or not ruling.errors or (zeroed := self.reference.with_zeroed_padding) is None:
            return ruling
        other = self._rule_against(seen, Envelope(zeroed, call, zeroed.truth(call), self._seed), call, samples)
        if other.fault is None:
            return replace(
                other, fault=replace(ruling.fault, kind="values", message=_ZEROED_PADDING), only_padding=True
            )
        return other if other.errors and max(other.errors) < max(ruling.errors) else ruling

    def _rule_against(self, seen: Seen, envelope: Envelope, call: Call, samples: Sequence[int]) -> Ruling:
        truth = envelope.truth
        outputs = trees.align(seen.outputs, truth.outputs)
        fault = _malformed(seen, outputs, truth, samples)
        errors = []
        if fault is None or fault.kind == "nonfinite":
            errors = _sample_errors(outputs, truth, len(samples))
        if fault is None and not seen.by_answers:
            excess = envelope.settle(outputs)
            if excess.ratio > 1:
                fault = self._wrong_values(seen.side, outputs, envelope, excess, samples)
        if fault is None:
            fault = self._side_effect(seen, envelope)
        if fault is not None:
            self.require_repeatable(call, truth if envelope.reference is self.reference else None)
        return Ruling(fault, errors, envelope)

    def _wrong_values(
        self, side: str, outputs: trees.Leaves, envelope: Envelope, excess: Excess, samples: Sequence[int]
    ) -> Fault:
        path, truth = excess.path, envelope.truth
        got, expected = (floats.real(each[path])[excess.position].item() for each in (outputs, truth.outputs))
        sample = _sample(excess.position, truth.outputs[path], samples)
        text = f"{_place(path, excess.position, sample, len(samples))} is {got:.9g} where float64 gives {expected:.9g}"
        if not truth.outputs[path].is_floating_point():
            return Fault(side, "values", f"wrong values: {text}, and no tie explains it", sample, path)
        text += f", {excess.ratio:.3g} times what rounding explains"
        if pattern := _constant_error(outputs[path], truth.outputs[path]):
            # Declaring a lower precision, as the message below advises, would hide this one.
            return Fault(side, "values", f"wrong values: {text}; most are {pattern}", sample, path)
        if dtype := self._lower_precision(outputs, path, envelope):
            message = (
                f"wrong values, of the size that less precision ({floats.dtype_name(dtype)}) gives: {text}. "
                f"Raise its precision, or declare it with dtype={floats.dtype_option(dtype)}"
            )
            return Fault(side, "precision", message, sample, path)
        return Fault(side, "values", f"wrong values: {text}", sample, path)

    def _lower_precision(self, outputs: trees.Leaves, path: str, envelope: Envelope) -> torch.dtype | None:
        """The half-precision format whose rounding would explain the errors, if there is one."""
        halves, values = [torch.bfloat16, torch.float16], floats.real(outputs[path])
        if values.numel() < _FEWEST_FOR_A_PATTERN:
            return None
        # Values that all fit a half-precision format name it better than the size of their errors does.
        holding = [dtype for dtype in halves if not floats.distance(values, values.to(dtype)).any()]
        for dtype in holding[:1] or reversed(halves):
            if floats.epsilon(dtype) > 2 * max(floats.epsilon(self.reference.working), self.reference.coarsest):
                coarse = Envelope(envelope.reference, envelope.call, envelope.truth, self._seed, floats.epsilon(dtype))
                fit = coarse.settle(outputs, _RUNS_BEFORE_DOUBTING_ROWS)
                if fit.ratio <= 1 and (holding or 0.1 < fit.overall < 1.5):
                    return dtype
        return None

    def _side_effect(self, seen: Seen, envelope: Envelope) -> Fault | None:
        truth, left = envelope.truth, {}
        for path in sorted((truth.effects.keys() | seen.effects.keys()) & truth.initial.keys()):
            if path.startswith("input") and not seen.writes_inputs:
                self.lost_input_writes = True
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


def _constant_error(got: Tensor, expected: Tensor) -> str | None:
    """Rounding scatters its errors. Says so if these are nearly all one factor or one offset instead."""
    got, expected = (floats.real(each).double().flatten() for each in (got, expected))
    telling = got.isfinite() & expected.isfinite() & (expected != 0)
    error, expected = (got - expected)[telling], expected[telling]
    if len(error) < _FEWEST_FOR_A_PATTERN:
        return None
    found = []
    for errors, words in ((error / expected, "{:.3g} of their size"), (error, "{:.3g}")):
        if typical := float(errors.median()):
            scatter = (errors / typical - 1).abs().kthvalue(math.ceil(0.9 * len(errors))).values
            found.append((float(scatter), f"off by about {words.format(typical)}"))
    scatter_of_best, pattern = min(found, default=(math.inf, None))
    return pattern if scatter_of_best < 0.3 else None


def _take(outputs: trees.Leaves, rows: list[int]) -> trees.Leaves:
    return {path: values[rows] for path, values in outputs.items()}


def _malformed(seen: Seen, outputs: trees.Leaves, truth: Truth, samples: Sequence[int]) -> Fault | None:
    """The faults that take no envelope to see."""
    if outputs.keys() != truth.outputs.keys():
        return Fault(seen.side, "shape", f"the wrong shape: {len(outputs)} outputs for {len(truth.outputs)}")
    for path, got in outputs.items():
        expected, dtype, name = truth.outputs[path], truth.dtypes[path], f"output {path}".strip()
        if got.shape != expected.shape:
            message = f"the wrong shape: {name} is {tuple(got.shape)} where the model gives {tuple(expected.shape)}"
            return Fault(seen.side, "shape", message, None, path)
        if got.dtype != dtype and not (seen.any_float_type and got.is_floating_point() and dtype.is_floating_point):
            names = floats.dtype_name(got.dtype), floats.dtype_name(dtype)
            return Fault(seen.side, "dtype", f"the wrong dtype: {name} is {names[0]}, not {names[1]}", None, path)
        got, expected, rounded = map(floats.real, (got, expected, expected.to(got.dtype)))
        wrong = (floats.distance(got, expected) == torch.inf) & (got != rounded)
        if wrong.any():
            position = tuple(wrong.nonzero()[0].tolist())
            sample = _sample(position, expected, samples)
            message = (
                f"NaN or infinity in the wrong place: {_place(path, position, sample, len(samples))} is "
                f"{got[position].item():.9g} where float64 gives {expected[position].item():.9g}"
            )
            return Fault(seen.side, "nonfinite", message, sample, path)
    return None


def _sample(position: tuple[int, ...], output: Tensor, samples: Sequence[int]) -> int | None:
    if output.shape[:1] == (len(samples),):
        return samples[position[0]]
    return samples[0] if len(samples) == 1 else None


def _place(path: str, position: tuple[int, ...], sample: int | None, samples: int) -> str:
    within = list(position[1:] if sample is not None and (samples > 1 or position[:1] == (0,)) else position)
    return (
        f"output {path}".strip() + (f" {within}" if within else "") + ("" if sample is None else f" of sample {sample}")
    )


def _sample_errors(outputs: trees.Leaves, truth: Truth, samples: int) -> list[float]:
    worst = torch.zeros(samples, dtype=torch.float64)
    for path, got in outputs.items():
        if got.numel():
            error = floats.distance(got, truth.outputs[path])
            worst = worst.maximum(error.reshape(samples if got.shape[:1] == (samples,) else 1, -1).amax(1))
    return worst.tolist()
