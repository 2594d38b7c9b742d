"""One plain run of a model, as a tree of module calls with the inputs that each got."""

import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient, floats, trees
from samebits.ambient import fastpath
from samebits.diagnosis.results import Line
from samebits.diagnosis.tapping import Forward, flat, like, refilled, tapped
from samebits.inputs.call import Call

_TORCH, _OURS = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"


@dataclass(eq=False)
class Visit:
    """One call of one module. A module that is used twice has two."""

    name: str
    call: Call
    site: Line | None
    """Where the user's code calls it."""
    outputs: list[Tensor] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    """Which of `inputs`, followed by the module's buffers, it changes."""
    children: list["Visit"] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        return flat((self.call.args, self.call.kwargs))

    def call_on(self, inputs: list[Tensor]) -> Call:
        """The same call on other values, such as another backend's."""
        return Call(*refilled((self.call.args, self.call.kwargs), like(self.inputs, inputs)))

    def walk(self) -> Iterator["Visit"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def size(self) -> int:
        return sum(1 for _ in self.walk())


class Snapshots:
    """Copies of tensors as they are now. A tensor that has not changed since its last copy gets that same copy."""

    def __init__(self) -> None:
        # Holding each tensor keeps its id from being reused.
        self._last: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._last or not floats.same_bits(*self._last[id(tensor)]):
            self._last[id(tensor)] = tensor, trees.copy_tensors([tensor])[0]
        return self._last[id(tensor)][1]

    def lasting(self) -> set[int]:
        """The ids of the copies whose originals were never written to afterwards."""
        return {id(twin) for tensor, twin in self._last.values() if floats.same_bits(tensor, twin)}


class _Recorder:
    def __init__(self, root: Visit) -> None:
        self.stack, self.snapshot = [root], Snapshots()

    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        visit = Visit(name, Call(args, kwargs).map(self.snapshot), user_line() or self.stack[-1].site)
        before = [*visit.inputs, *map(self.snapshot, module.buffers())]
        self.stack[-1].children.append(visit)
        self.stack.append(visit)
        output = forward(*args, **kwargs)
        self.stack.pop()
        visit.outputs = list(map(self.snapshot, flat(output)))
        after = map(self.snapshot, [*flat((args, kwargs)), *module.buffers()])
        visit.written = [place for place, (old, new) in enumerate(zip(before, after, strict=False)) if old is not new]
        return output


def run_plainly(module: Forward, call: Call) -> Any:
    """Eagerly, and off the fast path, which would hide a layer's children."""
    with ambient.uncompiled(), fastpath(False):
        return call.copy().on(module)


def record_visits(module: nn.Module, call: Call) -> tuple[Visit, set[int]]:
    """The model's own visit, and the ids of the recorded tensors that nothing overwrites later in the run."""
    recorder = _Recorder(root := Visit("", call, None))
    root.outputs = flat(
        run_plainly(tapped(module, recorder, {name for name, _ in module.named_modules() if name}), call)
    )
    return root, recorder.snapshot.lasting()


def user_line(or_torch: bool = False) -> Line | None:
    """The innermost line on the stack that is inside the running model and not PyTorch's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not Call.on.__code__:
        file = frame.f_code.co_filename
        if not file.startswith(_OURS) and (f"{_TORCH}nn/modules/" in file if or_torch else not file.startswith(_TORCH)):
            return Line(file, frame.f_lineno, linecache.getline(file, frame.f_lineno).strip())
        frame = frame.f_back
    return None
