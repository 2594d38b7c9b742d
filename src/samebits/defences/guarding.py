"""`guard`: serve fast, and recompute exactly the few samples whose answer rounding could change."""

import itertools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from samebits import floats, trees
from samebits.backends.backend import Backend, BackendLike, parse_backends
from samebits.comparison.comparing import DEFAULT_BACKENDS
from samebits.defences.arithmetic import VERSION
from samebits.defences.calibration import Calibration, calibrate
from samebits.defences.decoding import Replay
from samebits.defences.exactness import exact
from samebits.defences.examples import read_examples
from samebits.defences.second_opinion import COUNTING, Again, SecondOpinion, replaced
from samebits.defences.serving import Forward, Serving
from samebits.errors import TooClose, UsageError
from samebits.execution.starting import open_testbed
from samebits.inputs.call import Call
from samebits.models.copying import inference_view, weights_digest
from samebits.models.loading import ModelLike, load_model
from samebits.models.model import Model
from samebits.tasks.table import AnswerLike, margin_task
from samebits.tasks.task import scores as scores_in

FALLBACKS = ("exact", "abstain", "raise")
SPOT_CHECK = 1 / 512
_STEPS = 8
"""Tokens of each reply that a language model is calibrated on."""
_SMALL = 2**18
_log = logging.getLogger(__name__)


@dataclass
class Counts:
    """In samples. Each step of decoding is a sample."""

    served: int = 0
    stepped_in: int = 0
    spot_checked: int = 0
    breaches: int = 0
    """Samples that lay further from the reference than the calibration allows."""


class Guard(SecondOpinion):
    def __init__(
        self,
        model: nn.Module,
        calibration: Calibration,
        serve: Forward | None = None,
        fallback: str = "exact",
        spot_check: float = SPOT_CHECK,
    ) -> None:
        if fallback == "exact" and calibration.arithmetic is None:
            raise UsageError("The calibration was made without the exact model: calibrate again with this fallback.")
        super().__init__(model, serve, spot_check)
        self.calibration, self.fallback, self.counts = calibration, fallback, Counts()
        self._task = margin_task(Model(model, "the model"), calibration.answer, on_prompts=False)
        self._dtype = self._weights_dtype()
        self._uncalibrated: torch.dtype | None = None
        self._renew_reference()

    def _renew_reference(self) -> None:
        self._reference = (reference_for(self.model, self.fallback, self.calibration.arithmetic or VERSION),)

    def _weights_dtype(self) -> torch.dtype | None:
        return next((weight.dtype for weight in self.model.parameters() if weight.is_floating_point()), None)

    def weights_changed(self) -> None:
        if weights_digest(self.model) != self.calibration.weights:
            raise UsageError("The model's weights or buffers changed after it was calibrated: calibrate again.")
        super().weights_changed()
        self._renew_reference()

    def converted(self) -> None:
        super().converted()
        dtype = self._weights_dtype()
        # Widening half precision keeps the weights, and only takes rounding away.
        widened = dtype == torch.float32 and self._dtype != torch.float64
        if dtype and dtype != self._dtype and not widened and not self.calibration.covers_dtype(dtype):
            self._uncalibrated = dtype

    def _served(self, call: Call) -> tuple[Any, Call, Replay | None]:
        self._require_calibrated()
        return super()._served(call)

    def _require_calibrated(self) -> None:
        if self._uncalibrated:
            raise UsageError(
                f"The guard was cast to {floats.dtype_name(self._uncalibrated)}, which its calibration does not "
                "cover: cast the model, and calibrate again."
            )

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the calibration, for `sb.guard(model, calibration=file)`."""
        self.calibration.save(file)

    def settle(self, served: trees.Leaves, again: Again) -> trees.Leaves:
        self._require_calibrated()
        scores = scores_in(served).detach()
        allowance, margin = self.calibration.allowance(scores), self._task.margin(served)
        # Written so that NaN is close too. A score that overflowed has a wide margin, which means nothing.
        clear = (margin > 2 * allowance) & (scores.reshape(len(scores), -1).amax(1) < torch.inf)
        breached = bool(self.counts.breaches)
        close = ~clear.cpu() | breached
        spot = self.chance(len(scores))
        recomputed = (spot | close if self.fallback == "exact" else spot).nonzero()[:, 0]
        truth = again(recomputed) if len(recomputed) else {}
        if truth and not breached:
            self._count_breaches(scores[recomputed].cpu(), scores_in(truth).cpu(), allowance.cpu()[recomputed])
            if self.counts.breaches:
                return self.settle(served, again)
        with COUNTING:
            self.counts.served += len(scores)
            self.counts.spot_checked += int(spot.sum())
            self.counts.stepped_in += int(close.sum())
        if not close.any():
            return {}
        rows = close.nonzero()[:, 0]
        if self.fallback == "raise":
            raise TooClose(f"Another backend could answer differently on the samples {rows.tolist()}.")
        if self.fallback == "abstain":
            floating = {path: each for path, each in served.items() if each.is_floating_point() and each.ndim}
            return replaced(
                served,
                rows,
                {path: each[rows] * torch.nan for path, each in floating.items() if len(each) == len(scores)},
            )
        wanted = close[recomputed]
        return replaced(
            served, rows, {path: each[wanted] for path, each in truth.items() if each.shape[:1] == wanted.shape}
        )

    def _count_breaches(self, served: Tensor, truth: Tensor, allowance: Tensor) -> None:
        gaps = floats.distance(served, truth).reshape(len(truth), -1).amax(1)
        # Exact products turn an infinite input into NaN, which says nothing about the backend.
        defined = ~truth.isnan().reshape(len(truth), -1).any(1)
        if breaches := int(((gaps > allowance) & defined).sum()):
            with COUNTING:
                self.counts.breaches += breaches
            _log.warning(
                "The backend left its calibrated distance (%.3g): every sample now gets the fallback.", gaps.max()
            )


def reference_for(model: nn.Module, fallback: str, version: int = VERSION) -> nn.Module:
    if fallback != "exact":
        return inference_view(model)
    # For a very small model, compiling the native kernel would take longer than it could ever save.
    kernel = "float64" if sum(map(torch.numel, model.parameters())) < _SMALL else "int16"
    return exact(model, kernel, version=version)


def guard(
    model: ModelLike,
    inputs: object = None,
    on: Iterable[BackendLike] | None = None,
    *,
    serve: BackendLike | None = None,
    answer: AnswerLike = "auto",
    fallback: str = "exact",
    spot_check: float = SPOT_CHECK,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    limit: int | None = None,
) -> Guard:
    """A module that gives the same answers on these backends, at nearly full speed.

    It calibrates on `inputs`, by default for the backends of `compare`, or takes a saved `calibration`. `serve` runs
    the fast path; by default the model runs as part of the module. `fallback` is what a close sample gets: `exact`,
    `abstain` (NaN) or `raise` (`TooClose`).
    """
    if fallback not in FALLBACKS:
        raise UsageError(f"There is no fallback {fallback!r}: choose from {', '.join(FALLBACKS)}.")
    if (inputs is None) == (calibration is None):
        raise UsageError("The guard takes inputs to calibrate on, or a saved calibration: give one of the two.")
    loaded, served = load_model(model), [] if serve is None else [Backend.parse(serve)]
    task = margin_task(loaded, answer, on_prompts=loaded.text is not None)
    if calibration is None:
        backends = parse_backends(DEFAULT_BACKENDS if on is None else on, at_least=1)
        backends += [each for each in served if each.label not in [backend.label for backend in backends]]
        calibration = _calibrated(loaded, backends, inputs, limit, answer, fallback)
    else:
        calibration = calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
        calibration.require_covers(loaded.module, [*parse_backends(on or (), at_least=0), *served])
        # The distance is between scores, so it holds for any answer that is read from them.
        calibration = calibration if answer == "auto" else replace(calibration, answer=task.name)
    return Guard(loaded.module, calibration, Serving(loaded, served[0]) if served else None, fallback, spot_check)


def _calibrated(
    model: Model, backends: list[Backend], inputs: object, limit: int | None, answer: AnswerLike, fallback: str
) -> Calibration:
    # Calibrating runs the model, which must not write to the caller's buffers.
    model = replace(model, module=inference_view(model.module))
    with open_testbed(model, backends, at_least=1) as testbed:
        first = next(examples := read_examples(testbed, inputs, limit, _STEPS))
        call = first.call.take(slice(1)) if first.call.rows else first.call
        task = margin_task(model, answer, bool(first.prompts), (call, testbed.check_input(call)))
        sides = [testbed.open(backend, first.call) for backend in testbed.backends]
        reference = reference_for(model.module, fallback)
        return calibrate(model.module, reference, sides, itertools.chain([first], examples), task)
