"""A recording as a witness. Other weights, other inputs and another model are named as such, and never as a fault."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.backends.backend import Backend
from samebits.backends.recording import Phase, Recording, StoredReference
from samebits.comparison.criteria.rounding import Judge, Seen
from samebits.comparison.results import SideResult
from samebits.comparison.witness import Witness
from samebits.execution.lineup import Lineup
from samebits.inputs.call import Call
from samebits.reference.model import NoReference
from samebits.tasks.prompting import NO_TOKEN, Encode, Generate, Score, prompt_rows

_USE_ITS_INPUTS = "leave out INPUTS, and the recorded ones are used."
_OTHER_BATCHES = f"it was recorded in other batches: drop --limit and batch=, and {_USE_ITS_INPUTS}"
OTHER_MODEL = (
    "it was recorded with the same weights but another model, whose float64 run gave other outputs: "
    "use the same code, or record again."
)


class _Mismatch(Exception):
    """The recording is of another job."""


def phase_of(call: Call) -> Phase:
    if isinstance(procedure := call.procedure, Generate):
        return "decode" if procedure.with_logits else "write"
    return "call" if procedure is None else "score" if isinstance(procedure, Score) else "encode"


def other_weights(recorded: dict[str, str], given: dict[str, str]) -> str | None:
    """Tensors are matched by their order, since a library may rename them."""
    if len(recorded) != len(given):
        return f"{len(recorded):,} tensors against {len(given):,}"
    differing = [
        name for name, one, other in zip(given, recorded.values(), given.values(), strict=True) if one != other
    ]
    return f"{len(differing):,} of {len(given):,} tensors differ, first {differing[0]}" if differing else None


class RecordedWitness(Witness):
    def __init__(self, backend: Backend, lineup: Lineup) -> None:
        super().__init__(backend, lineup)
        assert backend.recording is not None
        self.recording: Recording = backend.recording
        manifest = self.recording.manifest
        self.then = self.recording.parse(SideResult, manifest.side)
        self.fault = self.then.fault and replace(self.then.fault, side=backend.label)
        self.doubt = self.then.doubt
        self._reached, self._rebatched, self._questioned = 0, False, False
        expected = super().weights() if lineup.has_model else lineup.recordings[0].manifest.weights
        self.other_weights = other_weights(manifest.weights, expected)
        if self.other_weights:
            self.dismiss(f"it was recorded with other weights ({self.other_weights}): use the same, or record again.")

    def dismiss(self, reason: str) -> None:
        """Whatever it holds says nothing about this comparison."""
        self.running, self.fault, self.doubt, self.errors, self._reached = False, None, reason, {}, 0
        self.dismissed = True

    def observe(self, call: Call, sizes: Sequence[int] | None, offset: int) -> Seen | None:
        phase, stop = phase_of(call), offset + call.samples
        if not self.running:
            return None
        if stop > (held := self.recording.count(phase)):
            if self.then.fault or self.then.doubt:
                self.running = False
            elif held:
                self.dismiss(f"it was recorded on other inputs, {held:,} samples and no more: add --limit {held}.")
            else:
                self.dismiss(f"it was recorded on another kind of inputs: {_USE_ITS_INPUTS}")
            return None
        try:
            with self.recording.reading(_Mismatch):
                found = self._tensors(call, offset) if phase == "call" else (self._prompts(call, phase, offset), {})
        except _Mismatch as reason:
            self.dismiss(str(reason))
            return None
        self._reached = max(self._reached, stop)
        return self.seen(*found)

    def _tensors(self, call: Call, offset: int) -> tuple[trees.Leaves, trees.Leaves]:
        parts = []
        for number, step, rows in self.recording.covering("call", offset, offset + call.samples):
            recorded, outputs = self.recording.call(number), self.recording.get_all(step.outputs)
            if (step.start, step.count) == (offset, call.samples):
                _require_same(recorded, call, offset)
                return outputs, self.recording.get_all(step.effects)
            first = step.start + rows.start
            _require_same(recorded.take(rows), call.take(slice(first - offset, step.start + rows.stop - offset)), first)
            if step.effects or any(each.shape[:1] != (step.count,) for each in outputs.values()):
                raise _Mismatch(_OTHER_BATCHES)
            parts.append({path: each[rows] for path, each in outputs.items()})
        self._rebatched = True
        return {path: torch.cat([part[path] for part in parts]) for path in parts[0]}, {}

    def _prompts(self, call: Call, phase: Phase, offset: int) -> trees.Leaves:
        text = self.recording.manifest.text
        assert text is not None
        for sample, tokens in enumerate(prompt_rows(call), offset):
            if tokens.tolist() != text.tokens[sample]:
                raise _Mismatch(
                    f"it was recorded on other inputs (prompt {sample} has other tokens): "
                    "use the same prompts, tokenizer and chat template."
                )
        if phase == "encode":
            return self._rows(phase, offset, call.samples, None)
        if isinstance(call.procedure, Generate):
            return self._rows(phase, offset, call.samples, call.procedure.steps)
        # The text that it scored is its own, of which the comparison may want only the start.
        forced = call.kwargs["tokens"]
        logits = self._rows(phase, offset, call.samples, forced.shape[1])[""]
        return {"": logits.masked_fill((forced == NO_TOKEN)[..., None], 0)}

    def _rows(self, phase: Phase, offset: int, count: int, steps: int | None) -> trees.Leaves:
        def fitted(values: Tensor) -> Tensor:
            if steps is None:
                return values
            if phase != "score" and steps > values.shape[1]:
                raise ValueError("it wrote fewer tokens than it claims")
            missing = (len(values), max(0, steps - values.shape[1]), *values.shape[2:])
            return torch.cat([values[:, :steps], values.new_zeros(missing)], 1)

        parts = [
            {path: fitted(each[rows]) for path, each in self.recording.get_all(step.outputs).items()}
            for _, step, rows in self.recording.covering(phase, offset, offset + count)
        ]
        paths = {"write": ["tokens"], "decode": ["tokens", "logits"]}.get(phase, [""])
        joined = {path: torch.cat([part[path] for part in parts]) for path in paths}
        axes = {"tokens": 2, "logits": 3, "": 2 if steps is None else 3}
        if any(len(each) != count or each.ndim != axes[path] or not each.numel() for path, each in joined.items()):
            raise ValueError("its outputs do not fit its prompts")
        return joined

    def question_fault(self, judge: Judge) -> None:
        """It passed where it was recorded, so a fault here may only mean that the model is not the same."""
        if self.then.fault or self._questioned:
            return
        self._questioned = True
        if not all(self._still_holds(each, judge) for each in self.recording.manifest.references if each.call):
            self.dismiss(OTHER_MODEL)
        elif self._rebatched:
            self.dismiss(_OTHER_BATCHES)

    def _still_holds(self, reference: StoredReference, judge: Judge) -> bool:
        assert reference.call is not None
        call, text = self.recording.read_call(reference.call), self._lineup.model.text
        if text and self.recording.manifest.text:
            call = Call((), {"procedure": (Score if text.kind == "causal" else Encode).of(text), **call.kwargs})
        try:
            truth = judge.reference.truth(call)
        except NoReference:
            return False
        return agrees(truth.outputs | truth.effects, *map(self.recording.get_all, (reference.truth, reference.spread)))

    def environment(self) -> dict[str, str]:
        return self.recording.manifest.environment

    def weights(self) -> dict[str, str]:
        return self.recording.manifest.weights

    def result(self) -> SideResult:
        errors = {sample: error for sample, error in self.then.errors.items() if sample < self._reached}
        self.errors = errors | self.errors
        return replace(super().result(), evidence=self.then.evidence, repeatable=self.then.repeatable)


def agrees(found: trees.Leaves, truth: trees.Leaves, spread: trees.Leaves) -> bool:
    """Whether two float64 runs are closer than one rounding of the working precision could tell."""
    found = trees.align(found, truth)
    return found.keys() == truth.keys() == spread.keys() and all(
        floats.real(found[path]).shape == floats.real(each).shape == spread[path].shape
        and bool((floats.distance(found[path], each) <= spread[path]).all())
        for path, each in truth.items()
    )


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
    raise _Mismatch(f"it was recorded on other inputs ({how}): {_USE_ITS_INPUTS}")
