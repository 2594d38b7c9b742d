"""Walk the nested containers that models take and return."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import UsageError

MAX_DEPTH = 32
Leaves = dict[str, Tensor]
_VALUES = (Tensor, np.ndarray, np.generic, bool, int, float, complex, str)


def _walk(tree: Any, visit: Callable[[str, Any], Any], kinds: tuple[type, ...], path: tuple[str, ...]) -> Any:
    if isinstance(tree, kinds):
        return visit(".".join(path), tree)
    if len(path) > MAX_DEPTH:
        raise UsageError(f"Inputs and outputs may nest {MAX_DEPTH} deep: flatten them, or break their cycle.")

    def child(key: object, value: Any, within: tuple[type, ...] = kinds) -> Any:
        return _walk(value, visit, within, (*path, str(key)))

    if isinstance(tree, Mapping):
        items = {key: child(key, value) for key, value in tree.items()}
        return type(tree)(**items) if dataclasses.is_dataclass(tree) else items
    if isinstance(tree, list | tuple):
        values = [child(place, value) for place, value in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {field.name: child(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)}
    elif hasattr(tree, "__dict__") and not callable(tree) and not isinstance(tree, ModuleType):
        # In any other object, such as a KV cache, numbers and text are settings and only tensors are data.
        fields = {key: child(key, value, (Tensor,)) for key, value in vars(tree).items() if not key.startswith("__")}
    else:
        return tree
    twin = copy.copy(tree)
    if twin is not tree:
        for key, value in fields.items():
            object.__setattr__(twin, key, value)
    return twin


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    return _walk(tree, lambda _, tensor: change(tensor), (Tensor,), ())


def tensors(tree: Any) -> Leaves:
    """Every tensor, by its dotted path."""
    found: Leaves = {}
    _walk(tree, found.setdefault, (Tensor,), ())
    return found


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, str):
        return torch.tensor(list(value.encode()), dtype=torch.uint8)
    return torch.tensor(np.array(value)) if isinstance(value, np.ndarray | np.generic) else torch.tensor(value)


def leaves(tree: Any) -> Leaves:
    """Everything comparable in an output, by its dotted path. Arrays, numbers and text become tensors."""
    found: Leaves = {}
    _walk(tree, lambda path, value: found.setdefault(path, _as_tensor(value)), _VALUES, ())
    return found


def rebuild(template: Any, values: Iterable[Tensor]) -> Any:
    """The inverse of `leaves`: the template's structure around other values."""
    remaining = iter(values)

    def restore(_: str, old: Any) -> Any:
        new = next(remaining)
        if isinstance(old, str):
            return bytes(new.tolist()).decode()
        return new if isinstance(old, Tensor | np.ndarray) else new.item()

    return _walk(template, restore, _VALUES, ())


def align(found: Leaves, paths: Iterable[str]) -> Leaves:
    """Name leaves as another backend does: by path where the paths match, else by order where the counts do."""
    wanted = list(paths)
    if set(found) == set(wanted):
        return {path: found[path] for path in wanted}
    return dict(zip(wanted, found.values(), strict=True)) if len(found) == len(wanted) else found


def copy_tensors(originals: Iterable[Tensor]) -> list[Tensor]:
    """Copies with the same strides and the same overlaps, since both select kernels and show in-place faults."""
    sources = [tensor.detach() for tensor in originals]
    copies = list(sources)
    sharing: dict[object, list[int]] = defaultdict(list)
    for place, tensor in enumerate(sources):
        if tensor.layout != torch.strided or tensor.numel() == 0:
            copies[place] = tensor.clone()
        else:
            sharing[tensor.untyped_storage().data_ptr(), tensor.dtype].append(place)
    for places in sharing.values():
        views = [sources[place] for place in places]
        start = min(int(view.storage_offset()) for view in views)
        memory = views[0].as_strided((max(map(_end, views)) - start,), (1,), start).clone()
        for place, view in zip(places, views, strict=True):
            copies[place] = memory.as_strided(view.shape, view.stride(), view.storage_offset() - start)
    return copies


def _end(view: Tensor) -> int:
    extent = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return int(view.storage_offset()) + extent + 1
