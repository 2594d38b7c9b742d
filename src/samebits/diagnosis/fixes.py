"""Try fixes on the whole model, smallest first, and time the one that works."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from samebits import floats, torch_private
from samebits.backends.compiled import Inductor
from samebits.backends.options import Options
from samebits.diagnosis.results import Fix, listed
from samebits.diagnosis.stages import Remedy
from samebits.diagnosis.trials import BackendUnderTest, Outcome, OutOfTime, Part
from samebits.errors import CannotRun, Crashed
from samebits.execution.executor import Executor
from samebits.timing import best_seconds

_KEEP_EAGER = """for name in {names!r}:
    part = model.get_submodule(name)
    part.forward = torch.compiler.disable(part.forward)"""
_WIDEN = """def cast(value, old, new):
    if isinstance(value, (tuple, list)):
        return type(value)(cast(each, old, new) for each in value)
    return value.to(new) if getattr(value, "dtype", None) == old else value

for name in {names!r}:
    part = model.get_submodule(name).to({wide})
    part.register_forward_pre_hook(lambda _, args: cast(args, {own}, {wide}))
    part.register_forward_hook(lambda _, args, output: cast(output, {wide}, {own}))"""


def _edits(subject: BackendUnderTest, names: list[str], part: Part | None) -> Iterator[Remedy]:
    what = listed(names)
    if part is not None and floats.epsilon(subject.working) > floats.epsilon(torch.float32):
        widen = partial(_WIDEN.format, own=subject.working, wide=torch.float32)
        if _trial(subject, part, Remedy("", widen(names=[""]), {}, True)).clean:
            yield Remedy(f"run {what} in float32", widen(names=names), {}, True)
    if issubclass(subject.runner, Inductor) and names and "" not in names:
        yield Remedy(f"keep {what} eager", _KEEP_EAGER.format(names=names), {"partial": True}, True)


def _trial(subject: BackendUnderTest, part: Part, remedy: Remedy) -> Outcome:
    if not remedy.edits_model:
        return subject.trial(part, remedy.options)
    lines, runner = remedy.lines, subject.runner

    def start(self: Any, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        # The very lines that the user will paste, on the backend's private copy.
        exec(lines, {"torch": torch, "model": module})
        runner.__init__(self, module, options, dtype)

    edited = copy.copy(subject)
    edited.runner = type(runner.__name__, (runner,), {"__init__": start})
    return edited.trial(part, remedy.options)


def _cost(subject: BackendUnderTest, fixed: Executor) -> float | None:
    try:
        unfixed = subject.open(subject.served, subject.call)
        unfixed.run(subject.call)
        with_fix, without = (best_seconds(partial(side.run, subject.call)) for side in (fixed, unfixed))
    except (CannotRun, Crashed, OutOfTime):
        return None
    return with_fix / without


def find_fix(subject: BackendUnderTest, remedies: Sequence[Remedy], names: list[str], part: Part | None) -> Fix | None:
    """`part` is the module that shows the fault, and `names` are all that do."""
    for remedy in itertools.chain(remedies, _edits(subject, names, part)):
        try:
            if (outcome := _trial(subject, subject.whole, remedy)).clean and outcome.side:
                return Fix(remedy.title, remedy.lines, _cost(subject, outcome.side))
        finally:
            if remedy.options.get("partial"):
                torch_private.forget_compiled(subject.served)
    return None
