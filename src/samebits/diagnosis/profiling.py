"""The divergence profile: what each layer inherits, and what it adds. It takes one compilation of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samebits import floats
from samebits.diagnosis.layers import choose_layers, kind_of
from samebits.diagnosis.results import Layer, Profile
from samebits.diagnosis.tapping import Forward, flat, tapped
from samebits.diagnosis.trials import BackendUnderTest, Bundle, Part, bundled
from samebits.diagnosis.visits import Visit
from samebits.errors import CannotRun, Crashed
from samebits.inputs.call import Call
from samebits.tasks.driving import Output

_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)


class _Watcher:
    """For each visit, `plan` has the places among its inputs, then its outputs, to keep, and whether to copy each."""

    def __init__(self, plan: list[tuple[list[tuple[int, bool]], ...]]) -> None:
        self.plan, self.count, self.inside = plan, 0, False
        self.kept: list[Tensor] = []

    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self.inside:
            return forward(*args, **kwargs)
        before, after = self.plan[self.count]
        self.count, self.inside = self.count + 1, True
        self._keep((args, kwargs), before)
        output = forward(*args, **kwargs)
        self._keep(output, after)
        self.inside = False
        return output

    def _keep(self, value: Any, places: list[tuple[int, bool]]) -> None:
        if places:
            tensors = flat(value)
            self.kept = self.kept + [tensors[place].clone() if copy else tensors[place] for place, copy in places]


class _Watched(Bundle):
    def __init__(self, model: nn.Module, names: set[str], watcher: _Watcher) -> None:
        super().__init__([tapped(model, watcher, names)])
        self.watcher = watcher

    def forward(self, *calls: Any) -> Any:
        self.watcher.count, self.watcher.kept = 0, []
        args, kwargs = calls[0]
        output = flat(self.members[0](*args, **kwargs))
        kept, self.watcher.kept = self.watcher.kept, []
        return output, kept


class Flattened(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.training = inner, False

    def forward(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        return flat(self.inner(*args, **kwargs))


def flattened(subject: BackendUnderTest, visit: Visit) -> nn.Module:
    return Flattened(subject.part(visit).module)


@dataclass(frozen=True)
class LayerRun:
    """One backend's run of the whole model, with what went into each layer and came out."""

    subject: BackendUnderTest
    visits: list[Visit]
    inputs: list[list[Tensor]]
    outputs: list[list[Tensor]]
    result: list[Tensor]


def run_fully(subject: BackendUnderTest, module: nn.Module, call: Call) -> Any:
    side = subject.open(module, call)
    try:
        output = side.run(call)
    except Crashed as error:
        raise CannotRun(f"{subject.label} crashed on the watched model ({error}).") from None
    if (evidence := side.evidence()) and evidence.fallback:
        raise CannotRun(f"{subject.label} did not run the watched model: {evidence.fallback}")
    return output


def watch(subject: BackendUnderTest, visits: list[Visit]) -> LayerRun:
    lasting, slots = subject.recording[1], dict[int, int]()

    def wanted(tensors: list[Tensor]) -> list[tuple[int, bool]]:
        """A tensor that several layers see is returned once, as every further output costs compile time."""
        places = []
        for place, tensor in enumerate(tensors):
            if id(tensor) not in slots:
                slots[id(tensor)] = len(slots)
                places.append((place, id(tensor) not in lasting))
        return places

    watcher = _Watcher([(wanted(visit.inputs), wanted(visit.outputs)) for visit in visits])
    watched = _Watched(subject.served, {visit.name for visit in visits}, watcher)
    result, kept = run_fully(subject, watched, bundled([subject.call]))
    if len(kept) != len(slots):
        raise CannotRun(f"{subject.label} calls other modules than eager PyTorch does.")
    inputs = [[kept[slots[id(each)]] for each in visit.inputs] for visit in visits]
    return LayerRun(
        subject, visits, inputs, [[kept[slots[id(each)]] for each in visit.outputs] for visit in visits], result
    )


@dataclass(frozen=True)
class Measurement:
    """The tensors behind a profile."""

    first: LayerRun
    second: LayerRun
    crossed: list[list[Tensor]]
    """The outputs of the first backend's layers on the second one's inputs."""

    def profile(self) -> Profile:
        labels = self.first.subject.label, self.second.subject.label
        ends = (_gap(*pair) for pair in zip(self.first.result, self.second.result, strict=False))
        largest = max((float(each.max()) for each in ends if each.numel()), default=0.0)
        return Profile(labels, [self._layer(place) for place in range(len(self.crossed))], largest)

    def _layer(self, place: int) -> Layer:
        name = self.first.visits[place].name
        module = self.first.subject.served.get_submodule(name)
        first, crossed, second = (each[place][0] for each in (self.first.outputs, self.crossed, self.second.outputs))
        axis = 1 if first.ndim > 3 or (first.ndim == 3 and isinstance(module, _CHANNELS_FIRST)) else first.ndim - 1

        def by_dimension(one: Tensor, other: Tensor) -> list[float]:
            gap = torch.atleast_1d(_gap(one, other)).movedim(max(axis, 0), 0)
            return gap.reshape(len(gap), -1).amax(1).tolist() if gap.numel() else [0.0]

        inherited, added = by_dimension(first, crossed), by_dimension(crossed, second)
        scale = float(floats.real(first).double().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num())
        total = max(by_dimension(first, second))
        return Layer(name, kind_of(name, module), scale, max(inherited), max(added), total, inherited, added)

    def suspicious(self, subject: BackendUnderTest) -> list[Visit]:
        """The layers whose watched outputs on this backend are not what rounding makes of their watched inputs."""
        watched, found = self.first if subject is self.first.subject else self.second, []
        for place, visit in enumerate(watched.visits):
            pairs = zip(self.crossed[place], self.second.outputs[place], strict=False)
            if all(floats.same_bits(*pair) for pair in pairs):
                continue
            subject.lab.check_time()
            part = subject.part(visit)
            part = Part(Flattened(part.truth or part.module), visit.call_on(watched.inputs[place]))
            if subject.judge(part, Output(watched.outputs[place]), writes_inputs=False).fault:
                found.append(visit)
        return found


def _gap(first: Tensor, second: Tensor) -> Tensor:
    return floats.distance(first, second) if first.shape == second.shape else torch.full(first.shape, torch.inf)


def measure(first: BackendUnderTest, second: BackendUnderTest, patterns: Sequence[str] | None = None) -> Measurement:
    visits = choose_layers(first.served, first.root, patterns)
    names = [visit.name for visit in visits]
    others = [second.root] if names == [""] else choose_layers(second.served, second.root, patterns or [*{*names}])
    if [visit.name for visit in others] != names:
        raise CannotRun(f"{first.label} and {second.label} do not run the same modules.")
    one, other = watch(first, visits), watch(second, others)
    calls = bundled([visit.call_on(inputs) for visit, inputs in zip(visits, other.inputs, strict=True)])
    return Measurement(one, other, run_fully(first, Bundle([flattened(first, visit) for visit in visits]), calls))
