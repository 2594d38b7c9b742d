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
from samebits.execution.executor import Executor
from samebits.execution.starting import open_testbed
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.tasks.task import Task


@dataclass(frozen=True)
class Deployment:
    model: Model
    """Gives an attacker its gradients."""
    sides: Sequence[Executor]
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


def answers_alone(sides: Sequence[Executor], example: Example, task: Task) -> list[Tensor]:
    """Each side's answer to one sample. With `batch=N`, the sample is its own neighbours."""
    sizes = (side.backend.options.get("batch", 1) for side in sides)
    copies = (Example(example.call.take([0] * size), [*example.prompts] * size) for size in sizes)
    return [task.answers(copy.read(side.run(copy.call), task))[:1] for copy, side in zip(copies, sides, strict=True)]


@dataclass(frozen=True)
class HardeningTarget:
    model: Model
    backends: Sequence[Backend]
    examples: Sequence[Example]
    task: Task | None
    """None if the model has no answer that one sample could change."""
    seed: int
    children: ExitStack
    """Closes the child processes of the deployments."""
    open_side: Callable[[Model, Backend, Call], Executor] | None = None

    @cached_property
    def plain(self) -> Deployment:
        return self.deploy()

    def deploy(self, module: nn.Module | None = None, backends: Sequence[Backend] | None = None) -> Deployment:
        model = self.model if module is None else replace(self.model, module=module, source=None)
        call, backends = self.examples[0].call, backends or self.backends
        if self.open_side:
            sides = [self.open_side(model, backend, call) for backend in backends]
        else:
            testbed = self.children.enter_context(open_testbed(model, backends, seed=self.seed))
            sides = [testbed.open(backend, call) for backend in testbed.backends]
        return Deployment(model, sides, [side.run for side in sides], call.procedure is not None)
