"""Activation patching: put one layer's difference into an eager run, and see what reaches the output.

A difference of a few ULP cannot be patched as it is: it makes every later rounding fall another way, and that noise
is as large as the whole difference between the backends. So it is magnified, and its effect scaled back down.
That effect is linear, so one backward pass gives it for every layer, wherever gradients tell the truth about the model.
"""

import math
from typing import Any, get_args

import torch
from torch import Tensor, nn

from samebits import floats, progress
from samebits.diagnosis.layers import kind_of
from samebits.diagnosis.profiling import LayerRun, Measurement, flattened
from samebits.diagnosis.results import Kind, Patching, Share
from samebits.diagnosis.tapping import Forward, changed, flat, tapped
from samebits.diagnosis.visits import run_plainly
from samebits.errors import CannotRun
from samebits.models.copying import private_copy
from samebits.models.effects import Buffers

_PATCH_SIZE = 1e-3
"""Relative to the layer's output: far above float32's rounding, and small enough for the model to be linear."""
_SLOPE_TOLERANCE = 0.05


class _Patcher:
    def __init__(self) -> None:
        self.count, self.inside, self.place = 0, False, -1
        self.patch: list[Tensor] = []
        self.zeros: list[list[Tensor]] | None = None
        """While it is a list, every output gets a zero added whose gradient can be asked for."""

    def aim(self, place: int, patch: list[Tensor]) -> None:
        self.count, self.inside, self.place, self.patch = 0, False, place, patch

    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self.inside:
            return forward(*args, **kwargs)
        self.inside = True
        output = forward(*args, **kwargs)
        self.count, self.inside = self.count + 1, False
        if self.zeros is not None:
            self.zeros.append(zeros := [torch.zeros_like(x, requires_grad=x.is_floating_point()) for x in flat(output)])
            return _plus(output, zeros)
        return _plus(output, self.patch) if self.count - 1 == self.place else output


def _plus(output: Any, terms: list[Tensor]) -> Any:
    patches = dict(zip(map(id, flat(output)), terms, strict=True))
    return changed(output, lambda x: x + patches[id(x)].to(x) if x.is_floating_point() and id(x) in patches else x)


def _minus(one: list[Tensor], other: list[Tensor]) -> list[Tensor]:
    if [each.shape for each in one] != [each.shape for each in other]:
        raise CannotRun("the backends give outputs of other shapes.")
    return [(a.double() - b.double()).masked_fill(a == b, 0) for a, b in zip(one, other, strict=True)]


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(each.double().nan_to_num(0, 0, 0).norm()) for each in tensors))


class _Effects:
    """What a change in one layer's output does to the model's, as a share of the backends' difference there."""

    def __init__(self, first: LayerRun, output: int, difference: Tensor) -> None:
        self._first, self._output, self._direction = first, output, difference / difference.square().sum()
        subject, self._patcher = first.subject, _Patcher()
        wide = torch.float32 if floats.epsilon(subject.working) > floats.epsilon(torch.float32) else None
        base = private_copy(subject.served, wide) if wide else subject.served
        self._model = tapped(base, self._patcher, {visit.name for visit in first.visits})
        self._call, self._buffers = subject.call.to(wide), Buffers(self._model)
        self._plain = self._run(-1, [])
        self._slopes = self._gradients()
        # A model that detaches or rounds has gradients that lie, which real patches at both ends and between show.
        places = {0, len(first.visits) // 2, len(first.visits) - 1}
        if self._slopes and not all(map(self._slope_holds, places)):
            self._slopes = []

    def _run(self, place: int, patches: list[Tensor]) -> Tensor:
        self._first.subject.lab.check_time()
        self._buffers.restore()
        self._patcher.aim(place, patches)
        return flat(run_plainly(self._model, self._call))[self._output].to("cpu", copy=True)

    def _gradients(self) -> list[list[Tensor]]:
        zeros = self._patcher.zeros = []
        try:
            with torch.enable_grad():
                output = self._run(-1, [])
                leaves = [each for layer in zeros for each in layer if each.requires_grad]
                output.backward((self._direction / self._direction.norm()).to(output), inputs=leaves)
        except RuntimeError:
            return []
        finally:
            self._patcher.zeros = None
        return [[(each if each.grad is None else each.grad).detach().cpu() for each in layer] for layer in zeros]

    def _slope_holds(self, place: int) -> bool:
        uphill = [each.double() for each in self._slopes[place]]
        if not _norm(uphill):
            # Right only for a layer that does not lead to this output, such as BERT's pooler.
            own = [each.double() for each in self._first.outputs[place]]
            return bool(_norm(own)) and self._patched(place, own, _PATCH_SIZE) == 0
        # No direction bends sooner than the steepest, so this step is shorter than a patch's, and taken both ways.
        step = self._gain(place, uphill) / 10
        real = (self._patched(place, uphill, step) + self._patched(place, uphill, -step)) / 2
        return real > 0 and abs(self.share(place, uphill) / real - 1) < _SLOPE_TOLERANCE

    def _gain(self, place: int, patches: list[Tensor]) -> float:
        return _PATCH_SIZE * _norm(self._first.outputs[place]) / (_norm(patches) or math.inf)

    def _patched(self, place: int, patches: list[Tensor], gain: float) -> float:
        if not (gain and _norm(patches)):
            return 0.0
        (effect,) = _minus([self._run(place, [each.nan_to_num(0, 0, 0) * gain for each in patches])], [self._plain])
        return float((effect * self._direction).sum()) / gain

    def share(self, place: int, patches: list[Tensor]) -> float:
        if not self._slopes:
            return self._patched(place, patches, max(1.0, self._gain(place, patches)))
        pairs = zip(self._slopes[place], patches, strict=True)
        return sum(float((slope * each.nan_to_num(0, 0, 0)).sum()) for slope, each in pairs) * float(
            self._direction.norm()
        )


def patch(measurement: Measurement) -> Patching:
    """Each layer's share of the difference in the model's first floating-point output."""
    first, second, subject = measurement.first, measurement.second, measurement.first.subject
    output = next((place for place, each in enumerate(first.result) if each.is_floating_point()), None)
    if output is None:
        raise CannotRun("the model has no floating-point output.")
    (difference,) = _minus([second.result[output]], [first.result[output]])
    if not (difference.isfinite().all() and difference.any()):
        raise CannotRun("the difference in the watched outputs is zero or not finite.")
    share, shares = _Effects(first, output, difference).share, []
    with progress.task("Patching", len(first.visits)) as advance:
        for place, visit in enumerate(first.visits):
            reference = subject.reference(flattened(subject, visit))
            exact = (reference.truth(visit.call_on(each.inputs[place])).outputs for each in (second, first))
            passed_on = _minus(*(list(each.values()) for each in exact))
            own = _minus(second.outputs[place], measurement.crossed[place])
            made = _minus(_minus(second.outputs[place], first.outputs[place]), passed_on)
            kind = kind_of(visit.name, subject.served.get_submodule(visit.name))
            shares.append(Share(visit.name, kind, share(place, own), share(place, made)))
            advance(1)
    groups = {kind: [each for each in shares if each.kind == kind] for kind in get_args(Kind)}
    kinds = [
        Share(kind, kind, sum(each.own for each in group), sum(each.total for each in group))
        for kind, group in groups.items()
        if group
    ]
    return Patching(shares, kinds, 1 - sum(each.own for each in kinds), 1 - sum(each.total for each in kinds))
