"""A recording as an executor. Other weights and other inputs are named as such, and never as a fault."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.backends import options as parse
from samebits.backends.backend import Backend
from samebits.backends.runner import Evidence
from samebits.errors import SamebitsError, UsageError
from samebits.inputs.call import Call
from samebits.recordings.format import Phase, Recording, StoredBatch
from samebits.tasks.driving import Output
from samebits.tasks.prompting import NO_TOKEN, Generate, Score, prompt_rows

_USE_ITS_INPUTS = "leave out INPUTS, and the recorded ones are used."
OTHER_BATCHES = f"it was recorded in other batches: drop --limit and batch=, and {_USE_ITS_INPUTS}"
_PRECISION_OPTIONS = {"dtype": parse.dtype, "tf32": parse.switch}


class Mismatch(SamebitsError):
    """The recording is of another job, so how its outputs differ says nothing."""


class Ended(Mismatch):
    """The recording holds fewer samples than were asked for."""


def phase_of(call: Call) -> Phase:
    if isinstance(procedure := call.procedure, Generate):
        return "decode" if procedure.with_logits else "write"
    return "score" if isinstance(procedure, Score) else "encode" if "prompts" in call.kwargs and procedure else "call"


def other_weights(recorded: dict[str, str], given: dict[str, str]) -> str | None:
    """Tensors are matched by their order, since a library may rename them."""
    if len(recorded) != len(given):
        return f"{len(recorded):,} tensors against {len(given):,}"
    differing = [
        name for name, one, other in zip(given, recorded.values(), given.values(), strict=True) if one != other
    ]
    return f"{len(differing):,} of {len(given):,} tensors differ, first {differing[0]}" if differing else None


class RecordedExecutor:
    """Gives what the recorded backend gave, after checking that the call is the one that it got."""

    def __init__(self, backend: Backend) -> None:
        self.recording = recording = Recording(backend.options["file"])
        with recording.reading():
            precision = {key: _PRECISION_OPTIONS[key](value) for key, value in recording.manifest.options.items()}
        self.backend = replace(backend, options=backend.options | precision, stored_traits=recording.manifest.traits)
        self.reached = 0
        """How many samples it has given."""
        self.rebatched = False

    def observe(self, call: Call, sizes: Sequence[int] | None = None, samples: Sequence[int] = ()) -> Output:
        phase, start = phase_of(call), samples[0]
        if phase != "decode" and start + call.samples > (held := self.recording.count(phase)):
            if held:
                raise Ended(f"it was recorded on other inputs, {held:,} samples and no more: add --limit {held}.")
            raise Ended(f"it was recorded on another kind of inputs: {_USE_ITS_INPUTS}")
        with self.recording.reading(Mismatch):
            if phase == "call":
                output = self._tensors(call.without_procedure(), start)
            else:
                self._require_same_source(call, phase, samples)
                output = Output(self._written(call, phase, samples))
        self.reached = max(self.reached, start + call.samples)
        return output

    def _tensors(self, call: Call, start: int) -> Output:
        parts = []
        for number, step, rows in self.recording.covering("call", start, start + call.samples):
            recorded, outputs = self.recording.call("call", number), self.recording.get_all(step.outputs)
            if (step.start, step.count) == (start, call.samples):
                _require_same(recorded, call, start)
                return Output(outputs, self.recording.get_all(step.effects))
            _require_same_rows(recorded, step, rows, call, start)
            if step.effects or any(values.shape[:1] != (step.count,) for values in outputs.values()):
                raise Mismatch(OTHER_BATCHES)
            parts.append({path: values[rows] for path, values in outputs.items()})
        self.rebatched = True
        return Output({path: torch.cat([part[path] for part in parts]) for path in parts[0]})

    def _require_same_source(self, call: Call, phase: Phase, samples: Sequence[int]) -> None:
        if (text := self.recording.manifest.text) is not None and "prompts" in call.kwargs:
            for sample, tokens in zip(samples, prompt_rows(call), strict=True):
                if tokens.tolist() != text.tokens[sample]:
                    raise Mismatch(
                        f"it was recorded on other inputs (prompt {sample} has other tokens): "
                        "use the same prompts, tokenizer and chat template."
                    )
        elif phase == "write":
            start = samples[0]
            for number, step, rows in self.recording.covering(phase, start, start + call.samples):
                _require_same_rows(self.recording.call(phase, number), step, rows, call.without_procedure(), start)

    def _written(self, call: Call, phase: Phase, samples: Sequence[int]) -> trees.Leaves:
        """The outputs of a procedure. Their second axis is cut or filled up to the length that this call gives."""
        spans = [(samples[0], samples[-1] + 1)]
        if phase == "decode":
            spans = [(place, place + 1) for place in map(self.recording.decoded.index, samples)]
        covering = (found for span in spans for found in self.recording.covering(phase, *span))
        parts = [
            {path: values[rows] for path, values in self.recording.get_all(step.outputs).items()}
            for _, step, rows in covering
        ]
        procedure, forced = call.procedure, call.kwargs.get("tokens")
        if isinstance(procedure, Generate):
            length, axes = procedure.steps, {"tokens": 2} | ({"logits": 3} if procedure.with_logits else {})
            if any(part["tokens"].shape[1] < length for part in parts):
                raise ValueError("it wrote fewer tokens than it claims")
        elif forced is not None:
            length, axes = forced.shape[1], {"": 3}
        elif procedure and procedure.per_token:
            length, axes = call.kwargs["prompts"].shape[1], {path: values.ndim for path, values in parts[0].items()}
        else:
            length, axes = None, {"": 2}
        joined = {path: torch.cat([_fitted(part[path], length) for part in parts]) for path in axes}
        for path, values in joined.items():
            if len(values) != call.samples or values.ndim != axes[path] or not values.numel():
                raise ValueError("its outputs do not fit its prompts")
        # The text that it scored is its own, of which the comparison may want only the start.
        return joined if forced is None else {"": joined[""].masked_fill((forced == NO_TOKEN)[..., None], 0)}

    def run(self, call: Call) -> Any:
        raise UsageError(f"{self.recording} is a recording, which can only be compared.")

    def evidence(self) -> Evidence | None:
        side = self.recording.manifest.side
        return self.recording.parse(Evidence, side["evidence"]) if side["evidence"] else None

    def close(self) -> None:
        pass


def _fitted(values: Tensor, length: int | None) -> Tensor:
    if length is None:
        return values
    missing = (len(values), max(0, length - values.shape[1]), *values.shape[2:])
    return torch.cat([values[:, :length], values.new_zeros(missing)], 1)


def _require_same_rows(recorded: Call, step: StoredBatch, rows: slice, given: Call, start: int) -> None:
    first = step.start + rows.start
    _require_same(recorded.take(rows), given.take(slice(first - start, step.start + rows.stop - start)), first)


def _require_same(recorded: Call, given: Call, first: int) -> None:
    if recorded.describe() != given.describe():
        how = f"sample {first} is in a batch of {given.describe()}, and was in one of {recorded.describe()}"
    elif recorded.form != given.form:
        how = f"sample {first} has other arguments"
    else:
        pairs = zip(recorded.tensors.values(), given.tensors.values(), strict=True)
        differing = [(one, other.cpu()) for one, other in pairs if not floats.same_bits(one, other.cpu())]
        if not differing:
            return
        gaps = floats.distance(*differing[0]).reshape(given.samples if differing[0][0].ndim else 1, -1).amax(1)
        row = int((gaps > 0).byte().argmax())
        how = f"sample {first + row} differs by up to {float(gaps[row]):.2g}"
    raise Mismatch(f"it was recorded on other inputs ({how}): {_USE_ITS_INPUTS}")
