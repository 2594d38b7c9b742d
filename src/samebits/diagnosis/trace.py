"""A module's run as straight-line Python, one PyTorch call to a line. Any of its lines make a module of their own."""

import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samebits import trees
from samebits.diagnosis.results import Line, Operator
from samebits.diagnosis.spelling import function_name, spell
from samebits.diagnosis.tapping import Forward, flat, tapped
from samebits.diagnosis.trials import Part, SameArguments
from samebits.diagnosis.visits import Snapshots, Visit, run_plainly, user_line
from samebits.errors import CannotRun
from samebits.inputs.call import Call

_REFLECTED = {"rsub": "-", "rdiv": "/", "rtruediv": "/", "rpow": "**", "rmod": "%", "rfloordiv": "//", "rmatmul": "@"}


@dataclass(frozen=True, eq=False)
class TracedOperator:
    operator: Operator
    path: tuple[str, ...]
    """The modules that were running, outermost first."""
    code: str
    reads: dict[str, Tensor]
    """The variables that it uses, with the values that they had."""
    makes: list[str]


class OperatorTrace(TorchFunctionMode):
    """Shapes, numbers and branches are fixed as they were in the recorded run."""

    def __init__(self, part: Part, visit: Visit, names: dict[int, str]) -> None:
        """`names` has the name in the whole model of each module of the part, by its place in `modules()`."""
        super().__init__()
        self.steps: list[TracedOperator] = []
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._count, self._snapshot, self._site = 0, Snapshots(), visit.site
        self._path: list[str] = []
        self._titles = {name: names.get(place) for place, (name, _) in enumerate(part.module.named_modules())}
        module = tapped(part.module, self)

        def recorded(*args: Any, **kwargs: Any) -> Any:
            for tensor in Call(args, kwargs).tensors.values():
                self._bind(tensor, "x")
            with self:
                return module(*args, **kwargs)

        outputs = flat(run_plainly(recorded, part.call))
        self._outputs = {self._names[id(each)][0] for each in outputs if id(each) in self._names}

    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if (title := self._titles[name]) is None:
            return forward(*args, **kwargs)
        self._path.append(title)
        output = forward(*args, **kwargs)
        self._path.pop()
        return output

    def _bind(self, tensor: Tensor, prefix: str) -> str:
        self._count += 1
        self._names[id(tensor)] = f"{prefix}{self._count}", tensor
        return self._names[id(tensor)][0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        before = {
            id(each): each if isinstance(each, nn.Parameter) else self._snapshot(each) for each in flat((args, kwargs))
        }
        result = func(*args, **kwargs)
        if not (flat(result) or name == "__setitem__"):
            return result
        reads: dict[str, Tensor] = {}

        def variable(value: Any) -> str:
            if not isinstance(value, Tensor):
                raise CannotRun(f"{name} takes a {type(value).__name__}, which cannot be written as Python.")
            known = self._names[id(value)][0] if id(value) in self._names else self._bind(value, "self.w")
            reads[known] = before.get(id(value), value)
            return known

        given = [spell(each, variable) for each in args]
        given += [f"{key}={spell(each, variable)}" for key, each in kwargs.items()]
        title, code = _expression(func, name, given)
        makes: list[str] = []

        def target(value: Any) -> str:
            if isinstance(value, Tensor):
                makes.append(self._bind(value, "v"))
                return makes[-1]
            return f"({''.join(f'{target(each)}, ' for each in value).strip()})" if flat(value) else "_"

        code = f"{code}\n{target(args[0])} = {given[0]}" if name == "__setitem__" else f"{target(result)} = {code}"
        line: Line | None = user_line() or self._site or user_line(or_torch=True)
        path = tuple(self._path) or ("",)
        self.steps.append(TracedOperator(Operator(title, path[-1], line), path, code, reads, makes))
        return result

    def fragment(self, steps: Sequence[TracedOperator]) -> Part:
        """These steps alone. What they read from others comes in as recorded, and what others read is returned."""
        made, chosen = [name for step in steps for name in step.makes], set(steps)
        given: dict[str, Tensor] = {}
        for step in steps:
            given |= {name: value for name, value in step.reads.items() if name not in made and name not in given}
        wanted = self._outputs.union(*(step.reads for step in self.steps if step not in chosen))
        returned = [name for name in made if name in wanted] or steps[-1].makes
        inputs = [name for name in given if not name.startswith("self.")]
        body = [line for step in steps for line in step.code.splitlines()] + [f"return {', '.join(returned)}"]
        header = f"class Part(nn.Module):\n    def forward({', '.join(['self', *inputs])}):"
        module = _defined("\n        ".join([header, *body]))
        # Fragments run side by side, and none may see what another writes in place.
        own = {name: each if isinstance(each, nn.Parameter) else _copy(each) for name, each in given.items()}
        for name in sorted(given.keys() - inputs):
            if isinstance(weight := own[name], nn.Parameter):
                module.register_parameter(name.removeprefix("self."), weight)
            else:
                module.register_buffer(name.removeprefix("self."), weight)
        return Part(module, Call(tuple(own[name] for name in inputs)))


def _copy(tensor: Tensor) -> Tensor:
    return trees.copy_tensors([tensor])[0]


def _expression(func: Any, name: str, given: list[str]) -> tuple[str, str]:
    """The operator's name, and the code that calls it."""
    if name == "__get__":
        return f"Tensor.{func.__self__.__name__}", f"{given[0]}.{func.__self__.__name__}"
    if not (hasattr(Tensor, name) and getattr(func, "__qualname__", "").startswith(("Tensor", "_Tensor"))):
        return function_name(func), f"{function_name(func)}({', '.join(given)})"
    if name in ("__getitem__", "__setitem__"):
        return f"Tensor.{name}", " = ".join([f"{given[0]}[{given[1]}]", *given[2:]])
    if name.strip("_") in _REFLECTED:
        return f"Tensor.{name}", f"({given[1]}) {_REFLECTED[name.strip('_')]} {given[0]}"
    return f"Tensor.{name}", f"{given[0]}.{name}({', '.join(given[1:])})"


def _defined(source: str) -> nn.Module:
    # Compilers and exporters read the source of what they trace.
    file = f"<samebits part {sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    # Dynamo may look these names up in the module that `__name__` names, and this one has both.
    scope: dict[str, Any] = {"torch": torch, "nn": nn, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    scope["Part"].source = source
    module: nn.Module = scope["Part"]().eval()
    return module


def record(model: nn.Module, part: Part, visit: Visit) -> OperatorTrace:
    titles = {id(module): name for name, module in model.named_modules()}
    inner = [titles[id(each)] for each in model.get_submodule(visit.name).modules()]
    return OperatorTrace(part, visit, dict(enumerate(inner, isinstance(part.module, SameArguments))))
