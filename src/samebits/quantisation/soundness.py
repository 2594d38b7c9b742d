"""Is an artefact a sound quantisation of a model?

Each quantiser is judged on its own input. All the rest must give the model's outputs once the quantisers are out.
"""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.errors import CannotRun
from samebits.execution.local import LocalExecutor
from samebits.inputs.call import Call
from samebits.models.copying import inference_view
from samebits.models.model import Model
from samebits.quantisation.flaws import EXPORT_AGAIN, Flaw, in_weights
from samebits.quantisation.matching import Match, match_layers, run_twin
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.range_checks import judge_range
from samebits.quantisation.tracing import Change, FloatLayer, run_replacing, trace_layers
from samebits.quantisation.weight_checks import judge_layer

_FLOAT_ERROR = 3e-4
"""The relative error of outputs that float32 kernels stay far below."""


@dataclass(frozen=True)
class Soundness:
    layers: int
    ranges: int = 0
    flaws: list[Flaw] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    """The quantised parts that could not be read, or matched with a layer of the model."""


@dataclass(frozen=True)
class _InFloat:
    """A run of the artefact without its quantisers."""

    outputs: trees.Leaves
    error: float
    slack: float


def relative_error(outputs: trees.Leaves, expected: trees.Leaves) -> float:
    """Of the worst output. Integers count only where there is nothing else."""
    shared = [path for path in expected if path in outputs]
    shared = [path for path in shared if expected[path].is_floating_point()] or shared
    if not shared or any(outputs[path].shape != expected[path].shape for path in shared):
        raise CannotRun("its outputs do not have the model's shapes once its layers are in float")
    errors = [0.0]
    for path in shared:
        got, wanted = outputs[path].double().cpu(), expected[path].double().cpu()
        size = wanted.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
        errors.append(float(floats.distance(got, wanted).norm() / size))
    return max(errors)


class _Examination:
    def __init__(self, quantised: QuantisedModel, model: Model, call: Call, folder: Path) -> None:
        self._quantised, self._model, self._call, self._folder = quantised, model, call, folder
        self._module, self._single = inference_view(model.module).float(), call.to(torch.float32)
        sources, output = trace_layers(self._module, self._single)
        self._expected, self._matching = trees.leaves(output), match_layers(quantised.layers, sources)
        self._matches = self._matching.matches

    def run(self) -> Soundness:
        result = Soundness(len(self._matches))
        unjudged = [*self._quantised.unread, *(layer.name for layer in self._matching.unmatched)]
        if flaws := [*self._quantised.flaws, *filter(None, map(judge_layer, self._matches))]:
            return replace(result, flaws=flaws)
        if unjudged:
            return replace(result, unjudged=unjudged)
        plain = [replace(match, may_rescale=False) if match.rescaling else match for match in self._matches]
        in_float = self._in_float(plain)
        if rescaled := [match for match in self._matches if match.rescaling]:
            # Factors that the quantiser moved are undone by the layer's neighbours. Wrong scales are not.
            with_factors = self._in_float(self._matches)
            if in_float.error <= max(with_factors.error, self._rounding):
                return replace(result, flaws=[_wrong_scales(match) for match in rescaled])
            in_float = with_factors
        activations = self._quantised.activations(self._matches, self._model, self._call, self._folder)
        ranges = [judge_range(activation) for activation in activations]
        flaws = self._missing_biases(in_float) or list(filter(None, ranges))
        if not flaws and in_float.error > self._rounding and in_float.error > self._allowed(in_float):
            flaws = self._wrong_gains(in_float) or self._wrong_elsewhere(in_float)
        return replace(result, ranges=len(ranges), flaws=flaws)

    def _leaves(self, output: Any) -> trees.Leaves:
        return trees.align(trees.leaves(output), self._expected)

    def _in_float(self, matches: Sequence[Match]) -> _InFloat:
        backend, slack = self._quantised.unquantised(matches, self._module, self._folder)
        outputs = self._leaves(LocalExecutor(backend, self._model, self._call, nullcontext, "shared").run(self._call))
        return _InFloat(outputs, relative_error(outputs, self._expected), slack)

    @property
    def _rounding(self) -> float:
        precisions = self._quantised.precision, self._model.dtype or torch.float32
        return max(_FLOAT_ERROR, 10 * max(map(floats.epsilon, precisions)))

    @cached_property
    def _loss(self) -> float:
        """What the layers' quantisers cost on these samples."""
        return relative_error(self._leaves(run_twin(self._module, self._single, self._matches)), self._expected)

    def _allowed(self, run: _InFloat) -> float:
        # Fused operators approximate a little, and fitted factors have some of the weights' rounding in them.
        sides = [min(match.layer.weight.shape[:2]) for match in self._matches if match.rescaling]
        fitted = min(0.5, 3 / min(sides) ** 0.5) if sides else 0
        return self._rounding + run.slack + min(self._loss / 10, 0.005) + fitted * self._loss

    def _with(self, changes: Mapping[FloatLayer, Change]) -> trees.Leaves:
        with torch.no_grad():
            return self._leaves(run_replacing(self._module, self._single, changes))

    def _wrong_gains(self, run: _InFloat) -> list[Flaw]:
        """Among many rescaled layers, those that explain the outputs if they alone are too large or too small."""
        paths = [path for path in run.outputs if path in self._expected and run.outputs[path].is_floating_point()]

        def moved(outputs: trees.Leaves) -> Tensor:
            return torch.cat([(outputs[path].cpu() - self._expected[path].cpu()).flatten() for path in paths])

        found = []
        for match in (match for match in self._matches if match.rescaling and paths):
            direction = moved(self._with({match.source: partial(_with_gain, match, 1.1)}))
            if abs(torch.cosine_similarity(direction, moved(run.outputs), 0)) > 0.7:
                gain = 1 + 0.1 * float(direction @ moved(run.outputs) / (direction @ direction))
                left = relative_error(run.outputs, self._with({match.source: partial(_with_gain, match, gain)}))
                found.append((left, in_weights(match.title, f"its output is {gain:.3g} times the model's")))
        best = min((left for left, _ in found), default=0)
        return [flaw for left, flaw in found if left < min(run.error / 2, 1.1 * best)]

    def _missing_biases(self, run: _InFloat) -> list[Flaw]:
        """A graph may add a bias far from its layer, so it is missing only if the model without it agrees."""
        suspects = [match for match in self._matches if match.layer.bias is None and match.source.bias is not None]
        if not suspects or run.error <= self._rounding:
            return []
        for chosen in [suspects, *([match] for match in suspects if suspects[1:])]:
            outputs = self._with({match.source: partial(_without_bias, match) for match in chosen})
            if relative_error(run.outputs, outputs) < run.error / 3:
                return [in_weights(match.title, "it lacks the model's bias", "bias and its scale") for match in chosen]
        return []

    def _wrong_elsewhere(self, run: _InFloat) -> list[Flaw]:
        found = f"with its quantised layers back in float, its outputs are still {run.error:.2%} off the model's"
        # Moved factors change a neighbour's weights on purpose.
        if not any(match.rescaling for match in self._matches):
            if flaws := self._quantised.float_flaws(self._matches, self._module):
                return flaws
            if first := self._first_wrong_input(run):
                found += f", and the first layer to get a wrong input is {first.title}"
        return [Flaw("weights", "", found, EXPORT_AGAIN)]

    def _first_wrong_input(self, run: _InFloat) -> Match | None:
        """Values are compared in sorted order, since a graph may lay them out otherwise."""
        call, expected = self._call.take([0]) if self._call.rows else self._call, dict[Match, Tensor]()

        def noting(match: Match, x: Tensor) -> Tensor:
            expected.setdefault(match, x.flatten().cpu().sort().values)
            return match.exact(x)

        with torch.no_grad():
            changes = {match.source: partial(noting, match) for match in reversed(self._matches)}
            run_replacing(self._module, call.to(torch.float32), changes)
        inputs = self._quantised.layer_inputs(self._matches, self._model, call, self._folder)
        for match, values in expected.items():
            if match in inputs and inputs[match].numel() == len(values):
                error = relative_error({"": inputs[match].flatten().sort().values}, {"": values})
                if error > self._rounding + run.slack:
                    return match
        return None


def _without_bias(match: Match, x: Tensor) -> Tensor:
    return match.source.apply(x, match.source.weight, None)


def _with_gain(match: Match, gain: float, x: Tensor) -> Tensor:
    return match.source.apply(x, gain * match.source.weight, match.source.bias)


def _wrong_scales(match: Match) -> Flaw:
    assert match.rescaling is not None
    factors = match.rescaling.of(torch.ones(())).flatten()
    least, most = (float(factors.kthvalue(1 + int(share * (len(factors) - 1))).values) for share in (0.02, 0.98))
    if most < 1.1 * least and abs((middle := float(factors.median())) - 1) > 0.005:
        return in_weights(match.title, f"its weights are {middle:.3g} times the model's")
    return in_weights(
        match.title, f"its channels are {float(factors.min()):.3g} to {float(factors.max()):.3g} times the model's"
    )


def judge_soundness(quantised: QuantisedModel, model: Model, call: Call) -> Soundness:
    """The call should hold a few samples, since the model and a float copy of the artefact both run on it."""
    with tempfile.TemporaryDirectory() as folder:
        return _Examination(quantised, model, call, Path(folder)).run()
