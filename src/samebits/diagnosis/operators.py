"""From a faulty module to the fewest operators that still show the fault."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from samebits import ambient
from samebits.diagnosis.results import Operator
from samebits.diagnosis.tapping import light_copy
from samebits.diagnosis.trace import OperatorTrace, TracedOperator
from samebits.diagnosis.trials import BackendUnderTest, Part
from samebits.diagnosis.visits import Visit, user_line
from samebits.torch_private import OperatorMode, OpOverload

_FEW = 12


def _smaller(steps: list[TracedOperator]) -> Iterator[list[list[TracedOperator]]]:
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


def fewest_steps(subject: BackendUnderTest, tape: OperatorTrace) -> list[TracedOperator] | None:
    """None if the recorded operators do not show the fault, which then lies in how the Python code is run."""

    def shows(steps: list[TracedOperator]) -> bool:
        return bool(steps and subject.trial(tape.fragment(steps)).fault)

    def narrower(rounds: Iterator[list[list[TracedOperator]]]) -> list[TracedOperator] | None:
        for candidates in rounds:
            if places := subject.faulty([tape.fragment(each) for each in candidates], most=1):
                return candidates[places[0]]
        return None

    # The whole tape costs as much to compile as the module, so it is tried only if the first round finds nothing.
    first = narrower(itertools.islice(_smaller(tape.steps), 1))
    if first is None and not shows(tape.steps):
        return None
    found = [first or narrower(itertools.islice(_smaller(tape.steps), 1, None))]
    while found[-1]:
        found.append(narrower(_smaller(found[-1])))
    # Candidates ran side by side, so the answer must show the fault once more by itself.
    fewest = next((each for each in reversed(found) if each and shows(each)), None)
    return fewest or (tape.steps if first is None or shows(tape.steps) else None)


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
    for log in logs:
        module, call = light_copy(part.module), part.call.copy()
        with ambient.uncompiled(), ambient.unfused() if log is logs[1] else nullcontext(), log:
            call.on(module)
    return [each for name, each in logs[0].seen.items() if name not in logs[1].seen and name.startswith("aten._")]
