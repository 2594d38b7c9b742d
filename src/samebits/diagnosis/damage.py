"""Each quantised layer's share of the damage to the outputs, from one backward pass for each call.

The float model runs with its layers quantised as the artefact has them. A layer's local error is its output minus the
float layer's on the same input. Projected on the damage's gradient at that output, it gives what the layer adds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient, trees
from samebits.diagnosis.results import Damage
from samebits.errors import CannotRun
from samebits.inputs.call import Call
from samebits.quantisation.layers import Quantiser
from samebits.quantisation.matching import Match
from samebits.quantisation.tracing import run_replacing
from samebits.tasks.jobs import batched
from samebits.tasks.task import scores


class _StraightThrough(torch.autograd.Function):
    """Gives `rounded` with the gradient of `exact`. `meter` gets their difference along that gradient."""

    @staticmethod
    def forward(context: Any, exact: Tensor, rounded: Tensor, meter: Tensor, bounds: tuple[float, float]) -> Tensor:
        context.error = rounded.clamp(*bounds).sub_(exact.clamp(*bounds))
        return rounded.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor, None]:
        return gradients[0], None, context.error.mul_(gradients[0]).sum(dtype=torch.float32).cpu(), None


def _rounded_in_passing(quantiser: Quantiser | None, values: Tensor) -> Tensor:
    return values if quantiser is None else values + (quantiser(values.detach()) - values.detach())


class _MeteredLayer:
    """Runs a quantised layer, and meters the error that keeping it in float would remove.

    A quantiser that it shares with a neighbour would stay, so that one rounds without being metered.
    """

    def __init__(self, match: Match, meter: Tensor) -> None:
        layer = match.layer
        in_float_scale = match.rescaling is None and layer.input_scale is None
        self._before = layer.input if layer.shares_input and in_float_scale else None
        self._after = layer.output if layer.shares_output and in_float_scale else None
        own = replace(layer, input=None if self._before else layer.input, output=None if self._after else layer.output)
        self._match = replace(match, layer=own, may_rescale=match.rescaling is not None)
        self._meter = meter

    def __call__(self, x: Tensor) -> Tensor:
        x = _rounded_in_passing(self._before, x)
        with torch.no_grad():
            rounded = self._match.quantised(x)
        exact = self._match.exact(x)
        if self._match.layer.kind == "embedding":
            # A table has its output's own steps, so a quantiser that stays would round the float table alike.
            exact = _rounded_in_passing(self._after, exact)
        straight_through: Any = _StraightThrough.apply
        output = straight_through(exact, rounded, self._meter, self._match.source.bounds)
        return _rounded_in_passing(self._after, output)


def _scores(output: Any) -> Tensor:
    floating = {path: values for path, values in trees.tensors(output).items() if values.is_floating_point()}
    if not floating:
        raise CannotRun("the model has no floating-point output.")
    return scores(floating)


def layer_damage(module: nn.Module, calls: Iterable[Call], matches: Sequence[Match], by_kl: bool) -> list[Damage]:
    """In the order of `matches`. The damage is the outputs' squared error, or with `by_kl` their KL divergence."""
    meters = {match.layer.name: torch.zeros((), requires_grad=True) for match in matches}
    changes = {match.source: _MeteredLayer(match, meters[match.layer.name]) for match in matches}
    total = 0.0
    for call in calls:
        with torch.no_grad(), ambient.uncompiled():
            expected = _scores(batched(lambda step: step.copy().on(module), call))
        with torch.enable_grad():
            got = _scores(batched(lambda step: run_replacing(module, step, changes), call))
        if got.shape != expected.shape or not got.requires_grad:
            raise CannotRun("no gradient leads from the model's output to its quantised layers.")
        error = (got.detach() - expected).nan_to_num_(0, 0, 0)
        uphill = got.detach().softmax(-1) - expected.softmax(-1) if by_kl else error
        torch.autograd.backward(got, uphill, inputs=list(meters.values()))
        total += float((uphill.float() * error).sum())
    if not total > 0:
        raise CannotRun("the quantised layers do not change the outputs.")
    modules = {match.layer.name: match.module for match in matches}
    return [
        Damage(name, modules[name], 0.0 if meter.grad is None else float(meter.grad) / total)
        for name, meter in meters.items()
    ]
