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
    """Notes which memory operators read and write, and stops one before it writes to the protected tensors."""

    def __init__(self, protected: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._protected = {*map(_memory, protected)} - {None}
        self.stopped, self.read, self.written = False, set[int | None](), set[int | None]()

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = [args[place] if place < len(args) else kwargs.get(key) for place, key in written_arguments(func)]
        self.written.update(map(_memory, tree_flatten(targets)[0]))
        if not self._protected.isdisjoint(self.written):
            self.stopped = True
            raise _WeightWrite
        self.read.update(map(_memory, tree_flatten((args, kwargs))[0]))
        return func(*args, **kwargs)


def _memory(value: object) -> int | None:
    with contextlib.suppress(RuntimeError):
        return value.untyped_storage().data_ptr() or None if isinstance(value, Tensor) else None
    return None


def behaviour(module: nn.Module, first: Call, second: Callable[[], Call | None]) -> Behaviour:
    """`second` gives the next call, and is asked only if the first one sets some state. The module is untouched."""
    for call in dict.fromkeys([first.take(slice(1)) if first.samples > 1 else first, first]):
        for share in (True, False):
            twin, watcher = private_copy(module, share=share), _Watcher(list(module.parameters()))
            try:
                changed = _tried(twin, call, watcher)[1]
            except Exception:
                # A model that cannot run is reported by the comparison itself.
                if watcher.stopped:
                    continue
                break
            may_carry = bool(changed) and call.procedure is None
            return Behaviour(not share, may_carry and _carries(module, first, second() or first, share))
    return Behaviour()


def _carries(module: nn.Module, first: Call, second: Call, share: bool) -> bool:
    """False for what is only written, such as a saved attention map, and for a cache that is filled once."""
    carried, watcher = private_copy(module, share=share), _Watcher()
    try:
        left = _tried(carried, first, _Watcher())[1]
        again = _tried(carried, first, watcher)[1]
        # Nothing shows whether a Python number is read, so one that goes on changing counts as state.
        if any(
            not isinstance(left[path], Tensor) or _memory(left[path]) in watcher.read
            for path in left.keys() & again.keys()
        ):
            return True
        outputs, expected = (
            _tried(twin, second, _Watcher())[0] for twin in (carried, private_copy(module, share=share))
        )
    except Exception:
        return True
    return outputs.keys() != expected.keys() or not all(map(floats.same_bits, outputs.values(), expected.values()))


def _tried(module: nn.Module, call: Call, watcher: _Watcher) -> tuple[trees.Leaves, dict[str, object]]:
    """The outputs, and the state that the call set. A tensor counts even if it kept its value, as it may in silence."""
    before = dict(_state(module))
    with ambient.seeded(0), ambient.uncompiled(), watcher:
        output = call.copy().on(module)

    def was_set(path: str, value: object) -> bool:
        if isinstance(value, Tensor):
            return value is not before.get(path) or _memory(value) in watcher.written - {None}
        return path not in before or repr(value) != repr(before[path])

    return trees.leaves(output), {path: value for path, value in _state(module) if was_set(path, value)}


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
