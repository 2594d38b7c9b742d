"""An audit's scan and its closing advice, each from what the audit already knows."""

from collections.abc import Sequence

import torch

from samebits.backends.lineup import Lineup
from samebits.chimeras.plan import Plan
from samebits.chimeras.results import Search
from samebits.comparison.results import Comparison, Pair
from samebits.detection.near_ties import without_dead_ties
from samebits.detection.results import Scan
from samebits.detection.scanning import looks_inside, scan_lineup, ties_only
from samebits.errors import UsageError
from samebits.workflows.hardening.results import Hardening
from samebits.workflows.hardening.trying import harden_lineup

_SAMPLES = 32
_ATTACKED = 2
_ATTACK_SECONDS = 2.0


def sound_pairs(lineup: Lineup, comparison: Comparison) -> list[tuple[Lineup, Pair]]:
    pairs = zip(comparison.pairs, lineup.backends[1:], strict=True)
    return [
        (lineup.only([lineup.backends[0], each]), pair)
        for pair, each in pairs
        if pair.verdict in ("rounding", "identical")
    ]


def scan_step(
    lineup: Lineup, comparison: Comparison, inputs: object, limit: int | None, budget: float
) -> Scan | str | None:
    """The scan of the pair that differs most, the reason why there is none, or None where it has no meaning."""
    pairs = [each for each in sound_pairs(lineup, comparison) if each[1].margins]
    if not pairs:
        return None
    two, pair = max(pairs, key=lambda each: max(each[1].differences))
    if looks_inside(two, inputs):
        if budget <= 0:
            return "the scan, as the time budget ran out."
        try:
            return scan_lineup(two, inputs, limit, "auto", budget)
        except UsageError as reason:
            return f"the scan. {reason}"
    flipped = torch.isin(torch.arange(len(pair.margins)), torch.tensor(pair.flips))
    differences = torch.tensor(pair.differences).nan_to_num(0, 0)
    margins = without_dead_ties(torch.tensor(pair.margins), flipped)
    return ties_only(two, margins, float(differences.max()), float(differences.median()) / 4)


def advice_step(
    lineup: Lineup, comparison: Comparison, searches: Sequence[Search], inputs: object, plan: Plan, budget: float
) -> Hardening | str | None:
    """The guard, tried on the first pair that was split. None if none was."""
    for two, pair in sound_pairs(lineup, comparison):
        found = next((each for each in searches if pair.second.label in each.backends), None)
        if found and (found.chimeras or pair.flips):
            if budget <= 0:
                return "trying a defence, as the time budget ran out: run samebits harden."
            short = Plan(answer=plan.answer, seed=plan.seed, budget=min(budget, _ATTACK_SECONDS))
            return harden_lineup(two, inputs, ["guard"], min(_SAMPLES, comparison.samples), short, _ATTACKED, found)
    return None
