"""From a faulty module to the fewest operators that still show the fault."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from samebits import ambient
from samebits.diagnosis.results import Operator
from samebits.diagnosis.tape import Step, Tape
from samebits.diagnosis.tapping import light_copy
from samebits.diagnosis.trials import Part, Subject
from samebits.diagnosis.visits import Visit, user_line
from samebits.torch_private import OperatorMode, OpOverload

_FEW = 12


def _smaller(steps: list[Step]) -> Iterator[list[list[Step]]]:
    """Rounds of candidates, the boldest first. A round takes one compilation."""
    count = len(steps)
    if 1 < count <= _FEW:
        yield [steps[start : start + size] for size in (1, 2, 3) if size < count for start in range(count - size + 1)]
    if count > _FEW:
        # The middle half holds a fault that the first cut goes through.
        yield [steps[: count // 2], steps[count // 2 :]]
        yield [steps[count // 4 : -(count // 4)]]
    cut = count // 3
    while cut > 1:
        yield [steps[cut:], steps[:-cut]]
        cut //= 2
    if 2 < count <= 2 * _FEW:
        yield [steps[:place] + steps[place + 1 :] for place in range(count)]


def fewest_steps(subject: Subject, tape: Tape) -> list[Step] | None:
    """None if the recorded operators do not show the fault, which then lies in how the Python code is run."""
    found = [tape.steps]
    while True:
        for candidates in _smaller(found[-1]):
            if places := subject.faulty([tape.fragment(each) for each in candidates], most=1):
                found.append(candidates[places[0]])
                break
            if len(found) == 1 and not subject.trial(tape.fragment(tape.steps)).fault:
                return None
            found += found[-1:] * (len(found) == 1)
        else:
            # Candidates ran side by side, so the answer must show the fault once more by itself.
            return next((each for each in reversed(found) if each and subject.trial(tape.fragment(each)).fault), None)


class _Log(OperatorMode):
    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self.seen: dict[str, Operator] = {}
        self._visit = visit

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, line = str(func.overloadpacket), user_line() or self._visit.site or user_line(or_torch=True)
        self.seen.setdefault(name, Operator(name, self._visit.name, line))
        return func(*args, **kwargs)


def fused_operators(part: Part, visit: Visit) -> list[Operator]:
    """The kernels that eager runs only on its fast paths, which no tape can record."""
    logs = _Log(visit), _Log(visit)
    for log, setting in zip(logs, (nullcontext(), ambient.unfused()), strict=True):
        module, call = light_copy(part.module), part.call.copy()
        with ambient.uncompiled(), setting, log:
            call.on(module)
    return [each for name, each in logs[0].seen.items() if name not in logs[1].seen and name.startswith("aten._")]
