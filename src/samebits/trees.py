"""Walk the nested containers that models take and return."""

import copy
import dataclasses
import numbers
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import UsageError

MAX_DEPTH = 32
Leaves = dict[str, Tensor]
_NUMBERS_AND_TEXT = (Tensor, np.ndarray, np.generic, bool, int, float, complex, str, bytes, Decimal, Fraction)
_SETTINGS = (type(None), type(...), ModuleType, torch.dtype, torch.device, np.dtype)
"""What an output may hold that is no result."""


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _is_value(value: object) -> bool:
    """Arrays of any library count, and so do pictures and data frames."""
    kind = type(value)
    return isinstance(value, _NUMBERS_AND_TEXT) or hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")


def _walk(tree: Any, visit: Callable[[str, Any], Any], is_leaf: Callable[[Any], bool], path: tuple[str, ...]) -> Any:
    if isinstance(tree, Tensor) and tree.is_nested and is_leaf is not _is_tensor:
        tree = tree.unbind()
    if is_leaf(tree):
        return visit(".".join(path), tree)
    if len(path) > MAX_DEPTH:
        raise UsageError(f"Inputs and outputs may nest {MAX_DEPTH} deep: flatten them, or break their cycle.")

    def child(key: object, value: Any, within: Callable[[Any], bool] = is_leaf) -> Any:
        return _walk(value, visit, within, (*path, str(key)))

    if isinstance(tree, Mapping):
        items = {key: child(key, value) for key, value in tree.items()}
        if dataclasses.is_dataclass(tree):
            return type(tree)(**items)
        # PyTorch 2.13 cannot compile a look for a plain dict's attributes.
        extras = getattr(tree, "__dict__", {}) if isinstance(tree, dict) and type(tree) is not dict else {}
        return items | {
            key: child(key, value) for key, value in extras.items() if _is_array(value) and key not in items
        }
    if isinstance(tree, list | tuple | deque):
        values = [child(place, value) for place, value in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if isinstance(tree, set | frozenset) and is_leaf is _is_value:
        return [child(place, value) for place, value in enumerate(sorted(tree, key=repr))]
    if _is_value(tree) or isinstance(tree, _SETTINGS) or (callable(tree) and not _is_record(tree)):
        return tree
    if (attributes := _attributes(tree)) is None:
        if is_leaf is _is_value:
            name = output_name(".".join(path))
            raise UsageError(f"The {name} is a {type(tree).__name__}: return tensors, arrays, numbers or text.")
        return tree
    # In Transformers' own objects, such as a KV cache, numbers and text are settings and only tensors are data.
    within = _is_tensor if any(kind.__module__.startswith("transformers.") for kind in type(tree).__mro__) else is_leaf
    fields = {key: child(key, value, within) for key, value in attributes.items()}
    twin = copy.copy(tree)
    if twin is not tree:
        for key, value in fields.items():
            object.__setattr__(twin, key, value)
    return twin


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _attributes(value: Any) -> dict[str, Any] | None:
    """None for an object that shows none."""
    if _is_record(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    members = (item for kind in type(value).__mro__ for item in vars(kind).items() if "__slots__" in vars(kind))
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType) and hasattr(value, name)]
    if not slots and not hasattr(value, "__dict__"):
        return None
    found = {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}
    return {name: attribute for name, attribute in found.items() if not name.startswith("__")}


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    return _walk(tree, lambda _, tensor: change(tensor), _is_tensor, ())


def copied(tree: Any, device: torch.device | None = None) -> Any:
    """With a copy of every tensor and array, which no later call can write to."""

    def fresh(_: str, values: Any) -> Any:
        return values.detach().to(device, copy=True) if isinstance(values, Tensor) else values.copy()

    return _walk(tree, fresh, _is_array, ())


def tensors(tree: Any) -> Leaves:
    """Every tensor, by its dotted path."""
    found: Leaves = {}
    _walk(tree, found.setdefault, _is_tensor, ())
    return found


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    if isinstance(value, str | bytes):
        return torch.tensor(list(value.encode() if isinstance(value, str) else value), dtype=torch.uint8)
    if isinstance(value, bool | int | float | complex | Decimal | Fraction):
        return torch.tensor(float(value) if isinstance(value, Decimal | Fraction) else value)
    array = np.array(value)
    return torch.tensor(array) if array.dtype.kind in "biufc" else _as_tensor(repr(array.tolist()))


def leaves(tree: Any) -> Leaves:
    """Everything comparable in an output, by its dotted path. Arrays, numbers and text become tensors."""
    found: Leaves = {}
    _walk(tree, lambda path, value: found.setdefault(path, _as_tensor(value)), _is_value, ())
    return found


def rebuild(template: Any, values: Iterable[Tensor | None]) -> Any:
    """The inverse of `leaves`: the template's structure around other values."""
    remaining = iter(values)

    def restore(_: str, old: Any) -> Any:
        if (new := next(remaining)) is None:
            return None
        if isinstance(old, str | bytes):
            return bytes(new.tolist()).decode() if isinstance(old, str) else bytes(new.tolist())
        return new.item() if isinstance(old, numbers.Number | np.generic) else new

    return _walk(template, restore, _is_value, ())


def lists_samples(output: Any, samples: int) -> bool:
    """Whether an output is a list with a dict for each sample, as torchvision's detectors give."""
    return isinstance(output, list) and len(output) == samples and all(isinstance(entry, dict) for entry in output)


def align(found: Leaves, paths: Iterable[str]) -> Leaves:
    """Name leaves as another backend does: by path, then by the path's last name, and the rest by their order."""
    wanted = list(paths)
    sources = {path: path for path in wanted if path in found}
    if len(sources) == len(found):
        return {path: found[path] for path in sources}
    for path in (path for path in wanted if path not in sources and not _last(path).isdecimal()):
        rivals = [other for other in wanted if _last(other) == _last(path)]
        matches = [other for other in found if _last(other) == _last(path) and other not in sources.values()]
        sources |= {path: matches[0]} if len(rivals) == len(matches) == 1 else {}
    rest = [path for path in found if path not in sources.values()]
    if len(found) == len(wanted):
        sources |= dict(zip([path for path in wanted if path not in sources], rest, strict=True))
        rest = []
    return {path: found[sources[path]] for path in wanted if path in sources} | {path: found[path] for path in rest}


def output_name(path: str) -> str:
    """Such as "output logits", or "output" for a model that returns one tensor."""
    return f"output {path}".strip()


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def copy_tensors(originals: Iterable[Tensor]) -> list[Tensor]:
    """Copies with the same strides and the same overlaps, since both select kernels and show in-place faults."""
    sources = [tensor.detach() for tensor in originals]
    copies = list(sources)
    sharing: dict[object, list[int]] = defaultdict(list)
    for place, tensor in enumerate(sources):
        if tensor.layout != torch.strided or tensor.numel() == 0 or tensor.is_neg() or tensor.is_conj():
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
