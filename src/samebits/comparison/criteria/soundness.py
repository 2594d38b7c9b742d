"""Whether a quantised backend that can be opened is a sound quantisation of the model."""

from collections.abc import Iterator, Mapping

import torch

from samebits.backends.backend import Backend
from samebits.comparison.criteria.criterion import Case, Criterion
from samebits.comparison.findings import Answered, Doubt, Finding, Findings
from samebits.comparison.results import Cause, Fault
from samebits.errors import CannotRun, brief, first_few
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.soundness import Soundness, judge_soundness

_SAMPLES = 4
_MOST_SAMPLES, _SMALL_INPUTS = 64, 2**14
"""More samples are taken while together they have fewer than this many float elements."""
_MOST_RANGES = 3
"""Other data spoil nearly every range, and the first ones tell why."""


class SoundnessCriterion(Criterion):
    def __init__(
        self, backends: Mapping[str, Backend], findings: Findings, model: Model, opened: Mapping[str, QuantisedModel]
    ) -> None:
        super().__init__(backends, findings)
        self._model = model
        self._waiting = dict(opened)

    def judge(self, case: Case) -> Iterator[Finding]:
        for label in [label for label in self._waiting if label in case.seen]:
            quantised, call = self._waiting.pop(label), _few(case.batch.call)
            try:
                yield _finding(label, judge_soundness(quantised, self._model, call), call.samples)
            except Exception as error:
                reason = str(error) if isinstance(error, CannotRun) else brief(error)
                yield Doubt(label, f"its layers could not be checked, as {reason.rstrip('.')}.", "soundness")


def _few(call: Call) -> Call:
    if call.rows is None:
        return call
    size = sum(tensor.numel() * (1 if tensor.is_floating_point() else 64) for tensor in call.tensors.values())
    count = _SAMPLES if call.procedure else min(max(_SAMPLES, _SMALL_INPUTS * call.rows // max(size, 1)), _MOST_SAMPLES)
    return call if count >= call.rows else call.take(torch.linspace(0, call.rows - 1, count).long().tolist())


def _finding(label: str, soundness: Soundness, samples: int) -> Finding:
    if flaws := soundness.flaws:
        first, others = flaws[0], len(flaws) - 1
        place = f"in {first.where}" if first.where else "outside its quantised layers"
        more = f" ({others:,} more place{'s are' if others > 1 else ' is'} wrong too)" * bool(others)
        shown = flaws[:_MOST_RANGES] if first.cause == "calibration" else flaws
        causes = tuple(Cause(flaw.cause, flaw.where, flaw.fix) for flaw in shown if flaw.where)
        advice = "" if first.where else f". {first.fix.rstrip('.')}"
        message = f"a mistake {place}: {first.found}{more}{advice}"
        return Fault(label, "values", message, causes=causes, question="soundness")
    if soundness.unjudged:
        reason = (
            f"samebits found no layer of the model to judge its {first_few(soundness.unjudged)} against: "
            "check that it was made from this model, or keep that part in float."
        )
        return Doubt(label, reason, "soundness")
    ranges = f", its {soundness.ranges:,} activation ranges fit the inputs" * bool(soundness.ranges)
    detail = (
        f"Its {soundness.layers:,} quantised layers have the model's weights to within their steps{ranges}, "
        f"and with those layers in float it gives the model's outputs on {samples:,} samples."
    )
    return Answered(label, "soundness", detail)
