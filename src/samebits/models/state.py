"""Try a model on a call or two, to learn whether it writes to its weights and whether it keeps state."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from samebits import ambient, floats, trees
from samebits.inputs.call import Call
from samebits.models.copying import Function, Wrapper, captured, private_copy
from samebits.torch_private import OperatorMode, OpOverload, tree_flatten, written_arguments

_PYTORCHS_OWN = set(vars(nn.Module())) - {"_buffers"}
_DEEPEST = 4


@dataclass(frozen=True)
class Behaviour:
    writes_weights: bool = True
    """True unless a run has shown otherwise."""
    keeps_state: bool = False
    """Whether what one call leaves in the model reaches a later call."""


class _WeightWrite(Exception):
    pass


class _Watcher(OperatorMode):
    """Stops an operator before it writes to the protected tensors, and notes which of the watched ones are read."""

    def __init__(self, protected: Sequence[Tensor], watched: Sequence[Tensor]) -> None:
        super().__init__()
        self._protected, self._watched = ({*map(_memory, tensors)} - {None} for tensors in (protected, watched))
        self.wrote, self.read = False, set[int | None]()

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        written = [args[place] if place < len(args) else kwargs.get(key) for place, key in written_arguments(func)]
        if written and not self._protected.isdisjoint(map(_memory, tree_flatten(written)[0])):
            self.wrote = True
            raise _WeightWrite
        if self._watched:
            self.read |= self._watched.intersection(map(_memory, tree_flatten((args, kwargs))[0]))
        return func(*args, **kwargs)


def _memory(value: object) -> int | None:
    with contextlib.suppress(RuntimeError):
        return value.untyped_storage().data_ptr() or None if isinstance(value, Tensor) else None
    return None


def behaviour(module: nn.Module, first: Call, second: Callable[[], Call | None]) -> Behaviour:
    """`second` gives the next call, and is asked only if the first one changes the model. The module is untouched."""
    weights = list(module.parameters())
    for call in dict.fromkeys([first.take(slice(1)) if first.samples > 1 else first, first]):
        for share in (True, False):
            twin, watcher = private_copy(module, share=share), _Watcher(weights, [])
            before = fingerprints(twin)
            try:
                _run(twin, call, watcher)
            except Exception:
                # A model that cannot run is reported by the comparison itself.
                if watcher.wrote:
                    continue
                break
            changes = call.procedure is None and fingerprints(twin) != before
            return Behaviour(not share, changes and _carries(module, first, second() or first, share))
    return Behaviour()


def _carries(module: nn.Module, first: Call, second: Call, share: bool) -> bool:
    """False for what is only written, such as a saved attention map, and for a cache that is filled once."""
    carried, fresh = private_copy(module, share=share), private_copy(module, share=share)
    try:
        initial = fingerprints(carried)
        _run(carried, first)
        once = fingerprints(carried)
        left = {
            path: value
            for path, value in _state(carried)
            if isinstance(value, Tensor) and once[path] != initial.get(path)
        }
        outputs, twice = _run(carried, second, watcher := _Watcher([], [*left.values()])), fingerprints(carried)
        if any(_memory(value) in watcher.read and twice.get(path) != once[path] for path, value in left.items()):
            return True
        expected = _run(fresh, second, _Watcher([], []))
    except Exception:
        return True
    return outputs.keys() != expected.keys() or not all(map(floats.same_bits, outputs.values(), expected.values()))


def _run(module: nn.Module, call: Call, watcher: _Watcher | None = None) -> trees.Leaves:
    with ambient.seeded(0), ambient.uncompiled(), watcher or contextlib.nullcontext():
        return trees.leaves(call.copy().on(module))


def fingerprints(module: nn.Module) -> dict[str, object]:
    """The buffers and plain attributes of a model, with each tensor as its digest."""
    return {path: _digest(value) if isinstance(value, Tensor) else repr(value) for path, value in _state(module)}


def _digest(values: Tensor) -> object:
    return floats.digest(values) if values.numel() < 2**16 else (values.shape, floats.checksum(values))


def _state(module: nn.Module) -> Iterator[tuple[str, object]]:
    for name, part in module.named_modules():
        # A batch norm in training mode never reads its running statistics, and a defence's counts change no output.
        if isinstance(part, Wrapper) or hasattr(part, "track_running_stats"):
            continue
        own = {key: value for key, value in vars(part).items() if key not in _PYTORCHS_OWN}
        if isinstance(part, Function):
            own = {"captured": captured(part.function), "own": getattr(part.function, "__dict__", {})}
        yield from _values(own, name, _DEEPEST)


def _values(value: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
    if value is None or isinstance(value, Tensor | int | float | str):
        yield path, value
    elif depth and not callable(value):
        children = (
            value.items()
            if isinstance(value, Mapping)
            else enumerate(value)
            if isinstance(value, list | tuple | deque)
            else getattr(value, "__dict__", {}).items()
        )
        for key, child in children:
            yield from _values(child, f"{path}.{key}", depth - 1)
