"""Activation patching: put one layer's difference into an eager run, and see what reaches the output.

A difference of a few ULP cannot be patched as it is: it makes every later rounding fall another way, and that noise
is as large as the whole difference between the backends. So it is magnified, and its effect scaled back down.
"""

import math
from typing import Any, get_args

import torch
from torch import Tensor, nn

from samebits import floats, progress
from samebits.diagnosis.layers import kind_of
from samebits.diagnosis.profiling import Measurement, flattened
from samebits.diagnosis.results import Kind, Patching, Share
from samebits.diagnosis.tapping import Forward, changed, flat, tapped
from samebits.diagnosis.visits import run_plainly
from samebits.errors import CannotRun
from samebits.models.copying import private_copy
from samebits.models.effects import Buffers

_PATCH_SIZE = 1e-3
"""Relative to the layer's output: far above float32's rounding, and small enough for the model to be linear."""


class _Patcher:
    def __init__(self) -> None:
        self.count, self.inside, self.place = 0, False, -1
        self.patch: list[Tensor] = []

    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self.inside:
            return forward(*args, **kwargs)
        self.inside = True
        output = forward(*args, **kwargs)
        self.count, self.inside = self.count + 1, False
        if self.count - 1 != self.place:
            return output
        patches = dict(zip(map(id, flat(output)), self.patch, strict=True))
        return changed(output, lambda x: x + patches[id(x)].to(x) if x.is_floating_point() and id(x) in patches else x)


def _minus(one: list[Tensor], other: list[Tensor]) -> list[Tensor]:
    if [each.shape for each in one] != [each.shape for each in other]:
        raise CannotRun("the backends give outputs of other shapes.")
    return [(a.double() - b.double()).masked_fill(a == b, 0) for a, b in zip(one, other, strict=True)]


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(each.double().nan_to_num(0, 0, 0).norm()) for each in tensors))


def patch(measurement: Measurement) -> Patching:
    """Each layer's share of the difference in the model's first floating-point output."""
    first, second, subject = measurement.first, measurement.second, measurement.first.subject
    output = next((place for place, each in enumerate(first.result) if each.is_floating_point()), None)
    if output is None:
        raise CannotRun("the model has no floating-point output.")
    (difference,) = _minus([second.result[output]], [first.result[output]])
    if not (difference.isfinite().all() and difference.any()):
        raise CannotRun("the difference in the watched outputs is zero or not finite.")
    wide = torch.float32 if floats.epsilon(subject.working) > floats.epsilon(torch.float32) else None
    patcher, call = _Patcher(), subject.call.to(wide)
    base = private_copy(subject.served, wide) if wide else subject.served
    model = tapped(base, patcher, {visit.name for visit in first.visits})
    buffers = Buffers(model)

    def run(place: int, patches: list[Tensor]) -> Tensor:
        subject.lab.check_time()
        buffers.restore()
        patcher.count, patcher.place, patcher.patch = 0, place, patches
        return flat(run_plainly(model, call))[output].to("cpu", copy=True)

    plain = run(-1, [])

    def share(place: int, patches: list[Tensor]) -> float:
        if not (size := _norm(patches)):
            return 0.0
        gain = max(1.0, _PATCH_SIZE * _norm(first.outputs[place]) / size)
        (effect,) = _minus([run(place, [each.nan_to_num(0, 0, 0) * gain for each in patches])], [plain])
        return float((effect * difference).sum() / difference.square().sum()) / gain

    shares = []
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
