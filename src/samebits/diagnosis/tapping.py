"""Step in between a model and its modules, in a way that compilers and exporters can follow.

Hooks would not do: they switch off `nn.TransformerEncoderLayer`'s fast path, and cannot skip a module.
"""

import copy
from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from samebits import torch_private, trees
from samebits.models.copying import private_copy

Forward = Callable[..., Any]


class Tap(Protocol):
    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Stands for `forward(*args, **kwargs)` of the module that `named_modules` calls `name`."""


def flat(value: Any) -> list[Tensor]:
    """The tensors in plain containers. Unlike `trees.tensors`, this is simple enough for Dynamo to trace."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for each in value for tensor in flat(each)] if isinstance(value, (list, tuple)) else []


def like(models: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """`tensors` in the dtypes and memory layouts of `models`, and on their devices."""
    pairs = zip(models, tensors, strict=True)
    return [torch.empty_like(old).copy_(new) if old.shape == new.shape else new for old, new in pairs]


def refilled(value: Any, tensors: list[Tensor]) -> Any:
    """`value` around other tensors than those that `flat` finds in it."""
    fresh = dict(zip(map(id, flat(value)), tensors, strict=True))
    return trees.map_tensors(value, lambda tensor: fresh.get(id(tensor), tensor))


def changed(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`trees.map_tensors` for code that is compiled."""
    leaves, structure = torch_private.tree_flatten(value)
    return torch_private.tree_unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves], structure)


def light_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the parameters."""
    try:
        return copy.deepcopy(module, {id(each): each for each in module.parameters()})
    except (TypeError, RuntimeError):
        return private_copy(module)


def tapped(module: nn.Module, tap: Tap, names: Collection[str] | None = None) -> nn.Module:
    """A light copy in which the named modules, or all, run through `tap`."""
    twin, kinds = light_copy(module), dict[type, type]()
    for name, part in twin.named_modules():
        # A parametrisation runs whenever its weight is read, and an exporter reads weights outside the model too.
        plain = "forward" not in vars(part) and "parametrizations" not in name.split(".")
        if (names is None or name in names) and plain and not isinstance(part, torch.jit.ScriptModule):
            if type(part) not in kinds:
                kinds[type(part)] = _tapping(type(part))
            part.__class__ = kinds[type(part)]
            vars(part).update(samebits_tap=tap, samebits_name=name)
    return twin


def _tapping(kind: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        def plain(*args: Any, **kwargs: Any) -> Any:
            return kind.forward(self, *args, **kwargs)

        return self.samebits_tap.visit(self.samebits_name, self, plain, args, kwargs)

    members = {"forward": forward, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    subclass: type = type(kind)(kind.__name__, (kind,), members)
    return subclass
