"""What an audit does after its verdict. Each step takes a share of the time, and says why if it is not made."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from samebits.chimeras.plan import Plan
from samebits.chimeras.results import Search
from samebits.chimeras.searching import search_inputs
from samebits.comparison.results import Comparison, Pair
from samebits.detection.near_ties import without_dead_ties
from samebits.detection.results import Scan
from samebits.detection.scanning import looks_inside, scan_testbed, ties_only
from samebits.diagnosis.choosing import Inputs
from samebits.diagnosis.locating import locate_compared
from samebits.diagnosis.results import Location
from samebits.errors import UsageError
from samebits.execution.testbed import Testbed
from samebits.inputs.prompts import are_prompts
from samebits.timing import Budget
from samebits.workflows.hardening.results import Hardening
from samebits.workflows.hardening.trying import harden_testbed

_GUARDED_SAMPLES = 32
_ATTACKED_SAMPLES = 2
_ATTACK_SECONDS = 2.0
_NO_TIME = "as the time budget ran out"


@dataclass
class Steps:
    testbed: Testbed
    comparison: Comparison
    inputs: object
    budget: Budget
    skipped: list[str] = field(default_factory=list)
    inconclusive: list[str] = field(default_factory=list)

    @property
    def _pairs(self) -> list[tuple[Testbed, Pair]]:
        first, *others = self.testbed.backends
        testbeds = (self.testbed.only([first, each]) for each in others)
        return list(zip(testbeds, self.comparison.pairs, strict=True))

    @property
    def _sound_pairs(self) -> list[tuple[Testbed, Pair]]:
        return [(two, pair) for two, pair in self._pairs if _is_sound(pair)]

    def locate(self, source: Inputs) -> Location | None:
        """None if there is nothing to locate."""
        testbed, comparison = self.testbed, self.comparison
        if comparison.verdict == "inconclusive" or not comparison.findings & {"fault", "flips", "loss"}:
            return None
        # A search that is still to come keeps its half.
        with self.budget.share(1 / 2 if self._sound_pairs else 1) as seconds:
            location = locate_compared(testbed, comparison, source, testbed.seed, seconds, testbed.isolate)
        self.skipped += [f"in locate, {each}" for each in location.skipped]
        return location

    def scan(self, limit: int | None) -> Scan | None:
        """Of the pair that differs most."""
        pairs = [(two, pair) for two, pair in self._sound_pairs if pair.margins]
        if not pairs:
            self.skipped.append("the scan, which needs two backends within rounding and an answer with a margin.")
            return None
        two, pair = max(pairs, key=lambda each: max(each[1].differences))
        if not looks_inside(two, self.inputs):
            return _scan_margins(two, pair)
        if self.budget.left <= 0:
            self.skipped.append(f"the scan, {_NO_TIME}.")
            return None
        try:
            with self.budget.share(1 / 4) as seconds:
                return scan_testbed(two, self.inputs, limit, "auto", seconds)
        except UsageError as reason:
            self.skipped.append(f"the scan. {reason}")
            return None

    def search(self, plan: Plan, samples: int) -> list[Search]:
        if not (
            isinstance(self.inputs, Tensor | str | os.PathLike) or are_prompts(self.inputs, self.testbed.model.text)
        ):
            self.skipped.append("the search, which needs a path, prompts or one tensor of samples.")
            return []
        searches, pairs, samples = [], self._pairs, min(samples, self.comparison.samples)
        for place, (two, pair) in enumerate(pairs):
            with self.budget.share(1 / (len(pairs) - place)) as seconds:
                if found := self._search_pair(two, pair, plan, samples, seconds):
                    searches.append(found)
        return searches

    def _search_pair(self, two: Testbed, pair: Pair, plan: Plan, samples: int, seconds: float) -> Search | None:
        what = f"the search on {pair.second.label}"
        if pair.verdict == "quantisation":
            self.skipped.append(f"{what}, as ordinary inputs split a quantised model from its source.")
            return None
        if not _is_sound(pair):
            self.skipped.append(f"{what}, which tells nothing until the verdict above is dealt with.")
            return None
        if seconds <= 0:
            self.skipped.append(f"{what}, {_NO_TIME}.")
            return None
        try:
            found = search_inputs(two, self.inputs, None, samples, replace(plan, budget=seconds))
        except UsageError as reason:
            self.skipped.append(f"{what}. {reason}")
            return None
        if found.verdict == "inconclusive":
            self.skipped.append(f"{what}: {found.problem}")
            self.inconclusive.append(what)
            return None
        return found

    def try_guard(self, plan: Plan, searches: Sequence[Search]) -> Hardening | None:
        """On the first pair that was split. None if none was."""
        for two, pair in self._sound_pairs:
            found = next((each for each in searches if pair.second.label in each.backends), None)
            if found and (found.chimeras or pair.flips):
                return self._guard_pair(two, plan, found)
        return None

    def _guard_pair(self, two: Testbed, plan: Plan, found: Search) -> Hardening | None:
        if self.budget.left <= 0:
            self.skipped.append(f"trying a defence, {_NO_TIME}: run samebits harden.")
            return None
        attack = replace(plan, budget=min(self.budget.left, _ATTACK_SECONDS), pockets=0)
        samples = min(_GUARDED_SAMPLES, self.comparison.samples)
        try:
            return harden_testbed(two, self.inputs, ["guard"], samples, attack, _ATTACKED_SAMPLES, found)
        except UsageError as reason:
            self.skipped.append(f"trying a defence. {reason}")
            return None


def _is_sound(pair: Pair) -> bool:
    return pair.verdict in ("rounding", "identical")


def _scan_margins(two: Testbed, pair: Pair) -> Scan:
    """The comparison has measured all that this needs."""
    flipped = torch.isin(torch.arange(len(pair.margins)), torch.tensor(pair.flips))
    differences = torch.tensor(pair.differences).nan_to_num(0, 0)
    margins = without_dead_ties(torch.tensor(pair.margins), flipped)
    return ties_only(two, margins, float(differences.max()), float(differences.median()) / 4)
