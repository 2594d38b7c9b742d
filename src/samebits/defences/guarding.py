"""`guard`: serve fast, and recompute exactly the few samples whose answer rounding could change."""

import itertools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from samebits import floats, trees
from samebits.backends.backend import Backend, BackendLike, parse_backends
from samebits.backends.lineup import line_up
from samebits.comparison import answers
from samebits.comparison.comparing import DEFAULT_BACKENDS
from samebits.defences.calibration import Calibration, calibrate
from samebits.defences.exactness import exact
from samebits.defences.examples import read_examples
from samebits.defences.second_opinion import Again, SecondOpinion, replaced
from samebits.defences.serving import Forward, Serving
from samebits.errors import TooClose, UsageError
from samebits.models.copying import inference_view, weights_digest
from samebits.models.loading import ModelLike, load_model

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
        super().__init__(inference_view(model), reference_for(model, fallback), serve, spot_check)
        self.calibration, self.fallback, self.counts = calibration, fallback, Counts()
        self._answer = margin_answer(calibration.answer)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the calibration, for `sb.guard(model, calibration=file)`."""
        self.calibration.save(file)

    def settle(self, served: trees.Leaves, again: Again) -> trees.Leaves:
        scores = answers.scores(served).detach()
        allowance, margin = self.calibration.allowance(scores), self._answer.margin(served, len(scores))
        assert margin is not None
        # Written so that a NaN margin is close too.
        close = ~(margin > 2 * allowance).cpu() | bool(self.counts.breaches)
        spot = self.chance(len(scores))
        recomputed = (spot | close if self.fallback == "exact" else spot).nonzero()[:, 0]
        truth = again(recomputed) if len(recomputed) else {}
        if truth and not self.counts.breaches:
            gaps = floats.distance(scores[recomputed].cpu(), answers.scores(truth).cpu()).reshape(len(recomputed), -1)
            # Exact products turn an infinite input into NaN, which says nothing about the backend.
            defined = ~answers.scores(truth).isnan().reshape(len(recomputed), -1).any(1).cpu()
            if breaches := int(((gaps.amax(1) > allowance.cpu()[recomputed]) & defined).sum()):
                self.counts.breaches = breaches
                _log.warning(
                    "The backend left its calibrated distance (%.3g): every sample now gets the fallback.", gaps.max()
                )
                return self.settle(served, again)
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


def reference_for(model: nn.Module, fallback: str) -> nn.Module:
    if fallback != "exact":
        return inference_view(model)
    # For a very small model, compiling the native kernel would take longer than it could ever save.
    return exact(model, "float64" if sum(map(torch.numel, model.parameters())) < _SMALL else "int16")


def margin_answer(answer: answers.AnswerLike) -> answers.Answer:
    parsed = answers.parse_answer("argmax" if answer == "auto" else answer)
    if parsed is None or parsed.kind not in ("argmax", "topk", "threshold"):
        raise UsageError("This defence needs an answer with a margin: set answer to argmax, topk:K or threshold:T.")
    return parsed


def guard(
    model: ModelLike,
    inputs: object = None,
    on: Iterable[BackendLike] = DEFAULT_BACKENDS,
    *,
    serve: BackendLike | None = None,
    answer: answers.AnswerLike = "auto",
    fallback: str = "exact",
    spot_check: float = SPOT_CHECK,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    limit: int | None = None,
) -> Guard:
    """A module that gives the same answers on these backends, at nearly full speed.

    It calibrates on `inputs`, or takes a saved `calibration`. `serve` runs the fast path; by default the model runs
    as part of the module. `fallback` is what a close sample gets: `exact`, `abstain` (NaN) or `raise` (`TooClose`).
    """
    if fallback not in FALLBACKS:
        raise UsageError(f"There is no fallback {fallback!r}: choose from {', '.join(FALLBACKS)}.")
    if (inputs is None) == (calibration is None):
        raise UsageError("The guard takes inputs to calibrate on, or a saved calibration: give one of the two.")
    loaded, served = load_model(model), [] if serve is None else [Backend.parse(serve)]
    if any(part.training for part in loaded.module.modules()):
        loaded = replace(loaded, module=inference_view(loaded.module))
    if loaded.text is not None and loaded.text.kind == "embedding":
        raise UsageError("An embedding has no margin to guard: use sb.exact.")
    if calibration is None:
        backends = parse_backends(on, at_least=1)
        backends += [each for each in served if each.label not in [backend.label for backend in backends]]
        with line_up(loaded, backends, at_least=1) as lineup:
            first = next(examples := read_examples(lineup, inputs, limit, _STEPS))
            lineup.check_input(first.call.take(slice(1)) if first.call.rows else first.call)
            sides = [lineup.open(backend, first.call) for backend in lineup.backends]
            reference, rule = reference_for(loaded.module, fallback), margin_answer(answer)
            calibration = calibrate(loaded.module, reference, sides, itertools.chain([first], examples), rule)
    else:
        calibration = calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
        if calibration.weights != weights_digest(loaded.module):
            raise UsageError("The calibration was made with other weights: calibrate again.")
        if served and served[0].label not in calibration.backends:
            raise UsageError(f"The calibration does not cover {served[0].label}: calibrate again with it.")
    return Guard(loaded.module, calibration, Serving(loaded, served[0]) if served else None, fallback, spot_check)
