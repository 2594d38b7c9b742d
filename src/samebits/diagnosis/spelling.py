"""Python source for values, functions and modules."""

import base64
import inspect
import math
import operator
import sysconfig
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits import floats
from samebits.errors import CannotRun

_MOST_SPELT_OUT = 600
_MODULE_OWN = set(vars(nn.Module())) - {"training"}
_BUILD = """def build(kind, buffers, **attributes):
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module"""
_UNPACK = """def unpack(text, dtype, shape):
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype).reshape(shape)"""


def function_name(function: Any) -> str:
    """A dotted name under `torch`."""
    own = getattr(function, "__name__", "")
    homes = ("torch", "torch.nn.functional", getattr(function, "__module__", None))
    for name in (*(f"{home}.{own}" for home in homes), f"torch.ops.{function}", torch.overrides.resolve_name(function)):
        try:
            if name and name.startswith("torch.") and operator.attrgetter(name[6:])(torch) == function:
                return name
        except (AttributeError, RuntimeError):
            continue
    raise CannotRun(f"{own or 'a callable'} is not one of PyTorch's functions.")


def spell(value: Any, other: Callable[[Any], str]) -> str:
    """An expression for `value`. `other` spells tensors and whatever else is not a literal."""

    def each(values: Any) -> str:
        return ", ".join(spell(one, other) for one in values)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or value is ... or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, slice):
        return f"slice({each((value.start, value.stop, value.step))})"
    if isinstance(value, tuple):
        return f"({each(value)}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{each(value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{spell(key, other)}: {spell(one, other)}" for key, one in value.items()) + "}"
    return other(value)


class Speller:
    """Spells tensors with their values and modules with their state, and collects the definitions that those need."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: dict[object, str] = {}

    def __call__(self, value: Any) -> str:
        return spell(value, self._other)

    def _other(self, value: Any) -> str:
        if isinstance(value, nn.Parameter):
            return f"nn.Parameter({self._tensor(value.detach())}, requires_grad={value.requires_grad})"
        if isinstance(value, Tensor):
            return self._tensor(value.detach())
        if isinstance(value, nn.Module):
            return self._module(value)
        if callable(value):
            return function_name(value)
        raise CannotRun(f"a {type(value).__name__} cannot be written as Python.")

    def _tensor(self, tensor: Tensor) -> str:
        if tensor.layout != torch.strided:
            raise CannotRun("a sparse tensor cannot be written as Python.")
        # The order of the axes in memory selects kernels, and some faults need it.
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        if not tensor.is_contiguous() and order != sorted(order):
            return f"{self._tensor(tensor.permute(order).contiguous())}.permute({np.argsort(order).tolist()})"
        if tensor.numel() <= _MOST_SPELT_OUT:
            values = tensor.flatten().tolist()
            if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
                values = [float(f"{each:.9g}") for each in values]
            text = f"torch.tensor({self(values)}, dtype={tensor.dtype}).reshape({self(tuple(tensor.shape))})"
        else:
            self.imports.add("import base64")
            self.definitions["unpack"] = _UNPACK
            packed = base64.b64encode(floats.bits(tensor.cpu().contiguous()).numpy().tobytes()).decode()
            text = f"unpack({packed!r}, {tensor.dtype}, {tuple(tensor.shape)})"
        return text if tensor.device.type == "cpu" else f"{text}.to({str(tensor.device)!r})"

    def _module(self, module: nn.Module) -> str:
        kind = self._class(type(module))
        own = {name: getattr(module, name) for name in dir(module) if _is_member(module, name)}
        buffers = dict(module.named_buffers(recurse=False))
        state = {name: each for name, each in own.items() if name not in buffers}
        if not buffers and state.keys() <= {"training"} and type(module).__init__ is nn.Module.__init__:
            return f"{kind}().eval()"
        # `dir` sorts, and leaves out the numbered children of a container, whose order matters.
        state = dict(module.named_children()) | state
        self.definitions["build"] = _BUILD
        return f"build({kind}, {self(buffers)}, **{self(state)})"

    def _class(self, kind: type) -> str:
        if getattr(nn, kind.__name__, None) is kind:
            return f"nn.{kind.__name__}"
        if kind not in self.definitions:
            try:
                source = vars(kind).get("source")
                installed = source is None and inspect.getfile(kind).startswith(sysconfig.get_path("purelib"))
                if installed and not kind.__module__.startswith("samebits."):
                    self.imports.add(f"import {kind.__module__}")
                    return f"{kind.__module__}.{kind.__qualname__}"
                for base in kind.__bases__:
                    self._class(base)
                self._define(kind, source, [] if source else vars(kind).values())
            except (OSError, TypeError):
                raise CannotRun(f"the source of {kind.__name__} is not at hand.") from None
        return kind.__name__

    def _define(self, thing: Any, source: str | None, members: Iterable[Any]) -> None:
        """After the definitions of the global names that its functions use."""
        self.definitions[thing] = ""
        for used in (inspect.getclosurevars(each) for each in members if inspect.isfunction(each)):
            for name, value in {**used.globals, **used.nonlocals}.items():
                if inspect.ismodule(value) and name not in ("torch", "nn", "F"):
                    self.imports.add(f"import {value.__name__} as {name}")
                elif inspect.isfunction(value) and value not in self.definitions:
                    self._define(value, None, [value])
                elif isinstance(value, Tensor | int | float | str | tuple):
                    self.definitions[name,] = f"{name} = {self(value)}"
        del self.definitions[thing]
        self.definitions[thing] = source or textwrap.dedent(inspect.getsource(thing)).rstrip()


def _is_member(module: nn.Module, name: str) -> bool:
    return name not in _MODULE_OWN and (name in vars(module) or not hasattr(type(module), name))
