"""Run parts of a model on a backend, and judge each as `compare` judges a whole."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from torch import nn

from samebits import floats, torch_private, trees
from samebits.backends.backend import Backend
from samebits.backends.eager import Eager
from samebits.backends.exported import Exported
from samebits.backends.options import FOR_PROMPTS, Options
from samebits.backends.served import Served
from samebits.comparison.criteria.judge import ReferenceJudge
from samebits.comparison.criteria.observed import Seen
from samebits.comparison.results import Fault
from samebits.defaults import TIMEOUT
from samebits.diagnosis.tapping import light_copy
from samebits.diagnosis.visits import Visit, record_visits
from samebits.errors import CannotRun, Crashed
from samebits.execution.child import ChildExecutor
from samebits.execution.executor import Executor
from samebits.execution.local import LocalExecutor, asked_dtype
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.reference.model import NoReference, Reference
from samebits.tasks.driving import Output

_SERVING = {"batch", "attention", "file", "call", *FOR_PROMPTS}
"""Options that concern the whole model. They are applied before it is taken apart."""


class OutOfTime(Exception):
    """The budget is spent, so no more parts are compiled."""


@dataclass
class Lab:
    """What all the trials of one search share."""

    seed: int = 0
    deadline: float = math.inf
    timeout: float = TIMEOUT
    isolate: bool = False
    """Whether parts run in a child process, because they may kill theirs."""
    builds: int = 0
    """Compilations and exports so far."""
    children: list[ChildExecutor] = field(default_factory=list)

    def check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def close(self) -> None:
        for child in self.children:
            child.close()


@dataclass(frozen=True, eq=False)
class Part:
    module: nn.Module
    call: Call
    truth: nn.Module | None = None
    """The module that defines the right result, where the backend serves another."""


@dataclass(frozen=True)
class Outcome:
    fault: Fault | None = None
    doubt: str | None = None
    side: Executor | None = None

    @property
    def clean(self) -> bool:
        return not (self.fault or self.doubt)


class Bundle(nn.Module):
    """Several parts side by side, each on inputs of its own, so that one compilation serves them all."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members, self.training = nn.ModuleList(members), False

    def forward(self, *calls: Any) -> Any:
        return [member(*args, **kwargs) for member, (args, kwargs) in zip(self.members, calls, strict=True)]


def bundled(calls: Sequence[Call], *more: Any) -> Call:
    return Call((*((each.args, each.kwargs) for each in map(Call.copy, calls)), *more))


def member(observation: Output, place: int) -> Output:
    """One part's share of what a bundle did, named as if it had run alone."""
    prefixes = {f"input {place}.0.": "input ", f"input {place}.1.": "input ", f"buffer members.{place}.": "buffer "}
    effects = {
        kind + path.removeprefix(prefix): values
        for path, values in observation.effects.items()
        for prefix, kind in prefixes.items()
        if path.startswith(prefix)
    }
    return Output(observation.value[place], effects)


class SameArguments(nn.Module):
    """Passes one tensor for several arguments, as the model does. Attention layers test for that."""

    def __init__(self, inner: nn.Module, same: dict[int | str, int | str]) -> None:
        super().__init__()
        self.inner, self.same, self.training = inner, same, False

    def forward(self, *args: object, **kwargs: object) -> object:
        given: dict[int | str, object] = dict(enumerate(args))
        given.update(kwargs.items())
        args = tuple(given[self.same.get(place, place)] for place in range(len(args)))
        return self.inner(*args, **{key: given[self.same.get(key, key)] for key in kwargs})


def _alone(model: nn.Module, visit: Visit) -> nn.Module:
    module = light_copy(model.get_submodule(visit.name))
    if not visit.name:
        return module
    # A visit's inputs and outputs are those of `forward`, inside any hooks.
    torch_private.drop_hooks(module)
    given: dict[int | str, Any] = dict(enumerate(visit.call.args))
    given.update(visit.call.kwargs.items())
    tensors = set(map(id, visit.inputs))
    firsts: dict[int, int | str] = {}
    same = {key: firsts.setdefault(id(value), key) for key, value in given.items() if id(value) in tensors}
    return SameArguments(module, same) if len(firsts) < len(same) else module


def _has_parts(foreign: Backend) -> bool:
    """A file can be exported afresh, unless it was quantised. A served module has children."""
    exported = issubclass(foreign.runner, Exported) and not foreign.is_quantised
    return exported or foreign.runner is Served


class BackendUnderTest:
    """One backend, with the model and one call in the precision and on the device that it asks for."""

    def __init__(self, backend: Backend, model: Model, call: Call, lab: Lab) -> None:
        self.label, self.lab, self._source = backend.label, lab, model.source
        self._foreign = backend.runner.is_foreign(backend.options)
        if self._foreign and not _has_parts(backend):
            raise CannotRun(f"{self.label} can only be run whole.")
        self.working = asked_dtype(backend, model, call)
        own = asked_dtype(replace(backend, options={}), model, call)
        self._cast = self.working if self._foreign and self.working != own else None
        self._declared = self._foreign and "dtype" in backend.options
        casts = {"device", "attention"} | (set() if self._foreign else {"dtype"})
        shaping = {key: value for key, value in backend.options.items() if key in casts}
        prepared = LocalExecutor(Backend("eager", Eager, shaping), model, call)
        self.model = self.served = prepared.runner.module
        self.call = prepared.place(call)
        self.runner = backend.runner
        self.options = {key: each for key, each in backend.options.items() if key not in _SERVING | casts - {"device"}}
        if backend.runner is Served:
            self.served, self.runner = Served(self.model, backend.options, self.working).module, Eager
            self.options.pop("dtype", None)
            if not list(self.served.children()):
                raise CannotRun(f"{self.label} can only be called whole: wrap an nn.Module, to run its layers.")
        self.whole = Part(self.served, self.call, self.model)
        self._child: ChildExecutor | None = None

    @property
    def is_eager(self) -> bool:
        return issubclass(self.runner, Eager) and self.runner.is_eager

    @cached_property
    def recording(self) -> tuple[Visit, set[int]]:
        return record_visits(self.served, self.call)

    @property
    def root(self) -> Visit:
        return self.recording[0]

    def part(self, visit: Visit) -> Part:
        truth = None if self.served is self.model else _alone(self.model, visit)
        return Part(_alone(self.served, visit), visit.call, truth)

    def open(self, module: nn.Module, call: Call, options: Options | None = None) -> Executor:
        self.lab.check_time()
        self.lab.builds += not self.is_eager
        backend, model = Backend(self.label, self.runner, self.options | (options or {})), Model(module, "the part")
        if not (self.lab.isolate or "isa" in self.options):
            return LocalExecutor(backend, model, call)
        if self._child is None or not self._child.alive:
            self._child = ChildExecutor(backend, self._source, lambda: self.lab.timeout)
            self.lab.children.append(self._child)
        self._child.backend = backend
        self._child.open(model, call)
        return self._child

    def reference(self, module: nn.Module) -> Reference:
        return Reference(module, self._cast, self.working, floats.TF32_EPSILON if self.options.get("tf32") else 0.0)

    @cached_property
    def _whole_reference(self) -> Reference:
        """The whole model is judged several times on the same call."""
        reference = self.reference(self.model)
        vars(reference).update(truth=cache(reference.truth), simulate=cache(reference.simulate))
        return reference

    def judge(self, part: Part, observation: Output, writes_inputs: bool = True) -> Outcome:
        whole = part.truth is self.model
        reference = self._whole_reference if whole else self.reference(part.truth or part.module)
        writes = writes_inputs and self.runner.writes_inputs
        seen = Seen(self.label, trees.leaves(observation.value), observation.effects, writes, self._declared)
        try:
            (ruling,) = ReferenceJudge(reference, self.lab.seed).rule(part.call, [seen], None, range(part.call.samples))
        except NoReference as reason:
            return Outcome(doubt=str(reason))
        return Outcome(ruling.fault)

    def verdict(self, part: Part, observation: Output, side: Executor) -> Outcome:
        """A run in which the backend fell back clears nothing."""
        outcome, evidence = self.judge(part, observation), side.evidence()
        return Outcome(outcome.fault, outcome.doubt or (evidence.fallback if evidence else None), side)

    def failure(self, error: CannotRun | Crashed) -> Outcome:
        if isinstance(error, CannotRun):
            return Outcome(doubt=str(error))
        return Outcome(Fault(self.label, "crash", f"a crash while running: {error}"))

    def trial(self, part: Part, options: Options | None = None) -> Outcome:
        """Run one part alone, with `options` on top of the backend's own."""
        try:
            side = self.open(part.module, part.call, options)
            return self.verdict(part, side.observe(part.call), side)
        except (CannotRun, Crashed) as error:
            return self.failure(error)

    def faulty(self, parts: Sequence[Part], most: int | None = None) -> list[int]:
        """The places of the parts that show a fault, up to `most` of them, from one compilation if none fails."""
        if len(parts) < 2:
            return [0] if parts and self.trial(parts[0]).fault else []
        call = bundled([each.call for each in parts])
        try:
            observation = self.open(Bundle([each.module for each in parts]), call).observe(call)
        except (CannotRun, Crashed):
            half = len(parts) // 2
            found = self.faulty(parts[:half], most)
            return found if found and most else found + [half + place for place in self.faulty(parts[half:], most)]
        found = []
        for place, part in enumerate(parts):
            if len(found) != most and self.judge(part, member(observation, place)).fault:
                found.append(place)
        return found
