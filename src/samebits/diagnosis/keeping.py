"""Take a quantised backend apart: name the layer of a fault, or choose the layers to keep in float."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from samebits.backends.backend import Backend
from samebits.comparison.gates import Limits
from samebits.comparison.results import Cause, Comparison, Fault, Pair
from samebits.diagnosis.choosing import Inputs
from samebits.diagnosis.damage import layer_damage
from samebits.diagnosis.results import Culprit, Damage, KeptLayers, Loss
from samebits.diagnosis.trials import OutOfTime
from samebits.errors import CannotRun, UsageError
from samebits.inputs.call import Call
from samebits.models.copying import inference_view
from samebits.models.model import Model
from samebits.quantisation.matching import Match, match_layers
from samebits.quantisation.readers import open_quantised
from samebits.quantisation.tracing import trace_layers

_RANKING_SAMPLES = 16
_LESS = 0.99
"""The share of the damage up to which a chosen number of layers has helped."""


@dataclass(frozen=True)
class Goal:
    """What keeping layers in float must achieve. With no limit and no count, that is to remove half the damage."""

    limits: Limits
    count: int | None
    """Keep this many layers, and do not search for the fewest."""

    def __post_init__(self) -> None:
        if self.count is not None and self.count < 1:
            raise UsageError(f"Keeping {self.count} layers in float changes nothing: give 1 or more.")

    @property
    def has_limits(self) -> bool:
        return self.limits != Limits()


def _is_cleared(pair: Pair) -> bool:
    """Whatever its gates say."""
    return not any(side.fault or side.doubt for side in (pair.first, pair.second))


def _damage(pair: Pair) -> float:
    """The mean KL divergence of a language model, and otherwise the squared error over the squared output."""
    cost = pair.cost
    if cost.kl:
        return cost.kl.value
    return math.nan if cost.sqnr is None else float(10 ** (-cost.sqnr / 10))


class _Restored(Match):
    """A faulty layer, which gets the model's bias even if it has lost its own."""

    @property
    def bias(self) -> Tensor | None:
        return None if self.source.bias is None else self.source.bias.float().cpu()


class QuantisedSide:
    """A quantised backend whose layers are matched with the float model's, and can be put back in float."""

    def __init__(
        self, backend: Backend, trusted: Backend, model: Model, source: Inputs, check_time: Callable[[], None]
    ) -> None:
        quantised = open_quantised(backend, model)
        if quantised is None:
            raise CannotRun(
                f"{backend.label} cannot be opened: give a file, or a quantised module with the model's names."
            )
        self._quantised, self._trusted, self._source, self._check_time = quantised, trusted, source, check_time
        self._module = inference_view(model.module)
        self._writes_text = model.text is not None and model.text.kind == "causal"
        self._device = model.device

    @cached_property
    def _calls(self) -> list[Call]:
        return [call.to(device=self._device) for call in self._source.first_calls(_RANKING_SAMPLES)]

    @cached_property
    def _matches(self) -> list[Match]:
        sources, _ = trace_layers(self._module, self._calls[0].take([0]) if self._calls[0].rows else self._calls[0])
        matching = match_layers(self._quantised.layers, sources)
        if matching.unmatched:
            # Other samples may take other branches.
            traces = (trace_layers(self._module, call)[0] for call in self._calls)
            sources = list({layer.key: layer for trace in traces for layer in trace}.values())
            matching = match_layers(self._quantised.layers, sources)
        if not matching.matches:
            raise CannotRun("no quantised layer has a float layer in the model: name the float model as MODEL.")
        return matching.matches

    @property
    def unranked(self) -> list[str]:
        """The quantised parts for which no float layer is known."""
        matched = {match.layer.name for match in self._matches}
        names = (*(layer.name for layer in self._quantised.layers), *self._quantised.unread)
        return [name for name in dict.fromkeys(names) if name not in matched]

    def damage(self) -> list[Damage]:
        self._check_time()
        return layer_damage(self._module, self._calls, self._matches, self._writes_text)

    def _compare_keeping(self, kept: Sequence[Match]) -> Comparison:
        self._check_time()
        with tempfile.TemporaryDirectory() as folder:
            backend = self._quantised.with_float(kept, Path(folder))
            return self._source.compare_again(self._trusted, replace(backend, label="that model"))

    def _at(self, cause: Cause) -> list[Match]:
        """A cause is in one layer, or at an activation that it describes by the layers around it."""
        if exact := [match for match in self._matches if match.title == cause.where]:
            return exact
        return [match for match in self._matches if f" {match.title} " in f" {cause.where} ".replace(", ", " ")]

    def culprit(self, fault: Fault) -> Culprit:
        """The layers that the comparison's checks found at fault, not yet confirmed the other way."""
        places: list[str] = []
        for cause in fault.causes:
            places += [match.module or match.layer.name for match in self._at(cause)] or [cause.where]
        first, *others = dict.fromkeys(places)
        return Culprit(first, fault, also=others, doubt="the model was not run with that part in float.")

    def confirmed(self, culprit: Culprit) -> Culprit:
        """Run the model with the faulty layers in float."""
        matches = [match for cause in culprit.fault.causes for match in self._at(cause)]
        if not matches:
            return culprit
        # The quantiser may also have moved a layer's factors or its bias elsewhere, and then they must stay there.
        attempts: list[Sequence[Match]] = [[_Restored(match.layer, match.source, False) for match in matches]]
        if any(match.rescaling or (match.bias is None) != (match.source.bias is None) for match in matches):
            attempts.append(matches)
        for kept in attempts:
            if _is_cleared(pair := self._compare_keeping(kept).pairs[0]):
                return replace(culprit, rest_is_sound=True, doubt=None)
        doubt = f"with that part in float the model is not cleared either. {pair.summary}"
        return replace(culprit, rest_is_sound=False if pair.verdict == "fault" else None, doubt=doubt)

    def keep(self, damage: Sequence[Damage], goal: Goal, before: Pair, samples: int) -> KeptLayers:
        """The fewest of the most damaging layers that meet the goal. `before` is the comparison with none kept."""
        ranked = [layer.name for layer in sorted(damage, key=lambda layer: -layer.share)]
        runs = {0: (before, samples)}

        def meets(count: int) -> bool:
            if count not in runs:
                kept = [match for match in self._matches if match.layer.name in ranked[:count]]
                comparison = self._compare_keeping(kept).allowing(goal.limits)
                runs[count] = comparison.pairs[0], comparison.samples
            pair = runs[count][0]
            if not _is_cleared(pair) or goal.has_limits:
                return _is_cleared(pair) and all(gate.outcome == "passed" for gate in pair.gates)
            return _damage(pair) <= (_LESS if goal.count else 0.5) * _damage(before)

        finished = True
        try:
            if goal.count:
                meets(min(goal.count, len(ranked)))
            else:
                _search_fewest(meets, len(ranked))
        except OutOfTime:
            if len(runs) == 1:
                raise
            finished = False
        tried = sorted(count for count in runs if count or not goal.count)
        count = next(filter(meets, tried), tried[-1])
        pair, samples = runs[count]
        outcome = [*map(str, pair.gates)] if _is_cleared(pair) else [pair.summary]
        if count and math.isfinite(left := _damage(pair) / (_damage(before) or math.nan)):
            rest = ", all from outside these layers" if count == len(ranked) and left >= 0.01 else ""
            outcome.insert(0, f"It has {left:.0%} of the damage left{rest}.")
        if not finished:
            outcome.append("The time budget ran out before the search ended.")
        curve = [_loss(number, runs[number][0], meets(number)) for number in sorted(runs)]
        lines = self._quantised.instructions(ranked[:count]) if count else ""
        limit = " and ".join(f"{gate.option} {gate.limit:g}" for gate in before.gates)
        limit = limit or ("less damage" if goal.count else "half the damage")
        return KeptLayers("float", ranked[:count], lines, limit, meets(count), samples, " ".join(outcome), curve)


def _loss(count: int, pair: Pair, met: bool) -> Loss:
    return Loss(count, _damage(pair), pair.flip_rate, met)


def _search_fewest(meets: Callable[[int], bool], most: int) -> None:
    """Try counts that double until one is enough, and then bisect below it."""
    too_few, enough = -1, 0
    while not meets(enough):
        if enough == most:
            return
        too_few, enough = enough, min(most, max(1, 2 * enough))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if meets(middle) else (middle, enough)
