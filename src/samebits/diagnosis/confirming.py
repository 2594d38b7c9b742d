"""Run the model on one backend, but for some modules that run on another.

The modules are cut out of the graph: what they were given becomes an output, and what they return an input. So one
compilation serves, also for an exported graph, and the two backends take turns until nothing changes.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from samebits import floats
from samebits.diagnosis.tapping import Forward, changed, flat, like, refilled, tapped
from samebits.diagnosis.trials import BackendUnderTest, Bundle, Outcome, bundled, member
from samebits.diagnosis.visits import Visit
from samebits.errors import CannotRun, Crashed

_OTHER_MODULES = "the backends do not call the same modules."


def _state(module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    return [*flat((args, kwargs)), *module.buffers()]


class _StandIn:
    def __init__(self, visits: list[Visit]) -> None:
        self.written = [visit.written for visit in visits]
        self.holds_objects = [_holds_objects((visit.call.args, visit.call.kwargs)) for visit in visits]
        self.answers: Any = None
        self.asked: list[list[Tensor]] = []
        self.inside = False

    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self.inside:
            return forward(*args, **kwargs)
        count = len(self.asked)
        self.asked = [*self.asked, [each.clone() for each in flat((args, kwargs))]]
        if self.holds_objects[count]:
            # Only the module itself can fill a KV cache. A fault in that stays, so this clears nothing falsely.
            self.inside = True
            forward(*args, **kwargs)
            self.inside = False
        output, values = self.answers[count]
        state = _state(module, args, kwargs)
        for place, value in zip(self.written[count], values, strict=True):
            state[place].copy_(value)
        return changed(output, lambda tensor: tensor.clone())


def _holds_objects(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_objects, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "__dict__") and not isinstance(value, Tensor) and not callable(value)


class _Hollow(Bundle):
    def __init__(self, model: nn.Module, visits: list[Visit]) -> None:
        stand_in = _StandIn(visits)
        super().__init__([tapped(model, stand_in, {visit.name for visit in visits})])
        self.stand_in = stand_in

    def forward(self, *calls: Any) -> Any:
        (args, kwargs), self.stand_in.answers = calls
        self.stand_in.asked = []
        output = self.members[0](*args, **kwargs)
        asked, self.stand_in.asked, self.stand_in.answers = self.stand_in.asked, [], None
        return output, asked


class _Answering(nn.Module):
    """A module that also returns what it wrote in place."""

    def __init__(self, inner: nn.Module, written: list[int]) -> None:
        super().__init__()
        self.inner, self.written, self.training = inner, written, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.inner(*args, **kwargs)
        state = _state(self.inner, args, kwargs)
        return output, [state[place] for place in self.written]


def _outermost(visit: Visit, names: Collection[str]) -> list[Visit]:
    return [visit] if visit.name in names else [each for child in visit.children for each in _outermost(child, names)]


def without(suspect: BackendUnderTest, trusted: BackendUnderTest, names: Collection[str]) -> Outcome:
    """Judge the whole model on `suspect`, with every call of the named modules on `trusted`."""
    if "" in names:
        return trusted.trial(trusted.whole)
    visits, twins = _outermost(suspect.root, names), _outermost(trusted.root, names)
    if [each.name for each in visits] != [each.name for each in twins]:
        return Outcome(doubt=_OTHER_MODULES)
    modules = [_Answering(trusted.part(twin).module, visit.written) for twin, visit in zip(twins, visits, strict=True)]
    asked, hollow = bundled([twin.call for twin in twins]), None
    try:
        answering = trusted.open(Bundle(modules), asked)
        # Each round settles at least one more of the calls.
        for _ in range(len(visits) + 2):
            answers = zip(visits, answering.observe(asked).value, strict=True)
            given = [(refilled(output, like(visit.outputs, flat(output))), left) for visit, (output, left) in answers]
            call = bundled([suspect.call], given)
            hollow = hollow or suspect.open(_Hollow(suspect.served, visits), call)
            observation = hollow.observe(call)
            if len(observation.value[1]) != len(visits):
                return Outcome(doubt=_OTHER_MODULES)
            earlier, asked = asked, bundled(list(map(Visit.call_on, twins, observation.value[1])))
            if all(map(floats.same_bits, earlier.tensors.values(), asked.tensors.values())):
                break
    except (CannotRun, Crashed) as error:
        return suspect.failure(error)
    assert hollow is not None
    if (evidence := answering.evidence()) and evidence.fallback and not trusted.is_eager:
        return Outcome(doubt=evidence.fallback)
    return suspect.verdict(suspect.whole, member(observation, 0), hollow)
