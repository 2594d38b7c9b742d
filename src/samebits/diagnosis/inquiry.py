"""The search for one fault, step by step: module, operators, confirmation, stage, fix and script."""

from collections.abc import Iterator
from dataclasses import replace

from samebits.diagnosis import narrowing
from samebits.diagnosis.confirming import without
from samebits.diagnosis.operators import fewest_steps, fused_operators
from samebits.diagnosis.results import Culprit, Operator
from samebits.diagnosis.trace import TracedOperator, record
from samebits.diagnosis.trials import BackendUnderTest
from samebits.diagnosis.visits import Visit
from samebits.errors import CannotRun

_MOST_TRIED = 3
_UNTRIED = "the rest of the model was not tried without it."


class Lead:
    """Modules that show a fault alone. The first one is named."""

    def __init__(self, suspect: BackendUnderTest, visits: list[Visit], culprit: Culprit) -> None:
        self._suspect, self.visit, self.culprit = suspect, visits[0], culprit
        self.module = self.smallest = suspect.part(self.visit)
        self.names = list(dict.fromkeys(each.name for each in visits))
        self.operators: list[Operator] = []
        self.taped = False
        self.no_operator: str | None = None

    def find_operators(self) -> None:
        suspect = self._suspect
        if suspect.served is not suspect.model:
            self.no_operator = "a served module is only compared layer by layer."
            return
        try:
            tape = record(suspect.model, self.module, self.visit)
            steps = fewest_steps(suspect, tape)
        except CannotRun as reason:
            self.no_operator = str(reason)
            return
        if steps is None:
            self.operators = fused_operators(self.module, self.visit) if suspect.is_eager else []
            if not self.operators:
                self.no_operator = (
                    f"the operators that eager runs are sound on {suspect.label}, so the module's Python code "
                    "takes another path there, or is traced wrongly."
                )
            return
        self.smallest, self.operators, self.taped = tape.fragment(steps), [each.operator for each in steps], True
        self._find_fusion(steps, tape.steps)

    def _find_fusion(self, steps: list[TracedOperator], everything: list[TracedOperator]) -> None:
        if any(len(each.path) < 2 for each in steps):
            return
        children = list(dict.fromkeys(each.path[1] for each in steps))
        if len(children) < 2:
            return
        self.culprit = replace(self.culprit, fused_with=children)
        involved = sum(each.path[1:2] in [(name,) for name in children] for each in everything)
        # The stack of all blocks holds both, but says nothing. The one where the wrong values appear does.
        if 2 * self.visit.size > self._suspect.root.size and 2 * involved < len(everything):
            inner = list(
                dict.fromkeys(_common([each.path for each in steps if each.path[1] == name]) for name in children)
            )
            if fault := self._suspect.trial(self.smallest).fault:
                self.culprit = replace(self.culprit, module=inner[-1], fused_with=inner[:-1], fault=fault)
                self.names[:1] = inner

    def confirm(self, trusted: BackendUnderTest) -> bool:
        outcome = without(self._suspect, trusted, self.names)
        if outcome.fault:
            doubt = f"the model still has {outcome.fault.message} with that part on {trusted.label}."
        else:
            doubt = f"the model did not run with that part on {trusted.label}: {outcome.doubt}"
        sound = False if outcome.fault else outcome.clean or None
        self.culprit = replace(self.culprit, rest_is_sound=sound, doubt=None if sound else doubt)
        return outcome.clean


def _common(paths: list[tuple[str, ...]]) -> str:
    """The innermost module that all the paths pass through."""
    shared: list[str] = [names[0] for names in zip(*paths, strict=False) if len(set(names)) == 1]
    return shared[-1]


def leads(suspect: BackendUnderTest, hints: list[Visit], whole_is_faulty: bool) -> Iterator[Lead]:
    """The likeliest first: what the profile hints at, then what a search from the top finds."""
    tried: list[list[Visit]] = []
    for from_the_top in (False, True) if whole_is_faulty else (False,):
        found = [suspect.root] if from_the_top else narrowing.faulty_visits(suspect, hints)
        found = narrowing.smallest(suspect, found) if found else []
        kinds: dict[type, list[Visit]] = {}
        for visit in found:
            kinds.setdefault(type(suspect.served.get_submodule(visit.name)), []).append(visit)
        for visits in (*list(kinds.values())[:_MOST_TRIED], found):
            if visits and visits not in tried:
                tried.append(visits)
                first = suspect.part(visits[0]) if visits[0].name else suspect.whole
                if fault := suspect.trial(first).fault:
                    also = [name for name in dict.fromkeys(each.name for each in visits) if name != visits[0].name]
                    yield Lead(suspect, visits, Culprit(visits[0].name, fault, also=also, doubt=_UNTRIED))
