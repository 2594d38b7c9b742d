"""The model under test, and a form of it deployed on each backend."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from samebits.backends.backend import Backend
from samebits.backends.options import FOR_PROMPTS
from samebits.backends.served import Served
from samebits.defences.examples import Example
from samebits.defences.serving import Forward
from samebits.execution.lineup import line_up
from samebits.execution.local import Side
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.tasks.answers import Answer


@dataclass(frozen=True)
class Deployment:
    model: Model
    """Gives an attacker its gradients."""
    sides: Sequence[Side]
    forwards: Sequence[Forward]
    """For each side, the defended model's forward pass."""
    on_prompts: bool

    def behind(self, defend: Callable[[Forward], Forward]) -> "Deployment":
        return replace(self, forwards=[defend(each) for each in self.forwards])

    @cached_property
    def backends(self) -> list[Backend]:
        """Backends that use the sides as they are, so that nothing compiles again."""
        return [
            _backend(side.backend, forward, self.on_prompts)
            for side, forward in zip(self.sides, self.forwards, strict=True)
        ]


def _backend(inner: Backend, forward: Forward, on_prompts: bool) -> Backend:
    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(Call(args, kwargs))

    options = {key: value for key, value in inner.options.items() if key == "batch" or key in FOR_PROMPTS}
    if on_prompts and not inner.runner.keeps_cache:
        options["cache"] = None
    return Backend(inner.label, Served, options | {"call": call})


def answers_alone(sides: Sequence[Side], example: Example, rule: Answer) -> list[Tensor]:
    """Each side's answer to one sample. With `batch=N`, the sample is its own neighbours."""
    copies = (replace(example, call=example.call.take([0] * each.backend.options.get("batch", 1))) for each in sides)
    return [each.answers(side.run(each.call), rule)[:1] for each, side in zip(copies, sides, strict=True)]


@dataclass(frozen=True)
class Subject:
    model: Model
    backends: Sequence[Backend]
    examples: Sequence[Example]
    answer: Answer | None
    seed: int
    children: ExitStack
    """Closes the child processes of the deployments."""
    open_side: Callable[[Model, Backend, Call], Side] | None = None

    @cached_property
    def plain(self) -> Deployment:
        return self.deploy()

    def deploy(self, module: nn.Module | None = None, backends: Sequence[Backend] | None = None) -> Deployment:
        model = self.model if module is None else replace(self.model, module=module, source=None)
        call, backends = self.examples[0].call, backends or self.backends
        if self.open_side:
            sides = [self.open_side(model, backend, call) for backend in backends]
        else:
            lineup = self.children.enter_context(line_up(model, backends, seed=self.seed))
            sides = [lineup.open(backend, call) for backend in lineup.backends]
        return Deployment(model, sides, [side.run for side in sides], call.procedure is not None)
