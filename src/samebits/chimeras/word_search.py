"""Find a string near a prompt that splits two backends, by swapping a few words and adding a short suffix.

The gradient proposes replacements for one word that should bring the margin to zero, and a batch screens them.
Pairs of screened swaps and twin tokens at the end then cancel what is left. Only strings within the backends' gap
go to the real backends.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from samebits import floats
from samebits.chimeras.open_backends import Spent
from samebits.chimeras.results import Chimera
from samebits.chimeras.text_target import TextSearchTarget
from samebits.chimeras.vocabulary import SEPARATOR
from samebits.inputs.prompts import Prompt

SUFFIX_WORDS = 4
SWAPPED_WORDS = 3
TWIN_SLOTS = 7
_FINE_SLOTS = 3
_FINE_GAP = 1e-3
"""Words alone can hit a wider gap than this."""
_TWIN_ROUNDS = 6
"""Rounds without a gain after which words are tried again, and a worse base is taken."""
_BATCH = 12
_LOOKED_AT = 400
_CONFIRMED_PER_ROUND = 4
_CURVATURE = 0.03
"""A first guess at a prediction's error, as a share of the most that so long a step could do."""
_TWIN_CURVATURE = 0.2
_OVERLAP = 0.01
"""How much of two measured effects is expected to be lost when they are made together."""
_NEAR = 0.02
Swaps = dict[int, int]
"""The new token at each changed position."""


@dataclass(frozen=True)
class _Candidate:
    swaps: Swaps
    tokens: list[int]
    text: str


class WordSearch:
    def __init__(
        self, arena: TextSearchTarget, index: int, prompt: Prompt, most_passes: float, deadline: float
    ) -> None:
        self._arena, self._index, self._original = arena, index, prompt
        self._most_passes, self._deadline, self._passes = most_passes, deadline, 0
        self._swapped: set[int] = set()
        self._tried: set[tuple[int, ...]] = set()
        self._curvature: dict[int, float] = {}
        self._fatigue: dict[int, float] = defaultdict(lambda: 1.0)
        self._effects: dict[int, dict[int, float]] = defaultdict(dict)
        self._just_combined = False
        self._stalls = 0

    def run(self) -> Chimera | None:
        arena, prompt = self._arena, self._original
        scores = arena.scores(prompt)
        arena.require_numbers(scores, prompt.name)
        if len(set(arena.answers(prompt, scores))) > 1 and (
            found := arena.confirm(self._index, prompt, prompt.text, 0, 2)
        ):
            return found
        self._options = torch.tensor(arena.text.choice_tokens(prompt) or range(scores.shape[1]))
        if len(self._options) < 2 or not arena.words:
            return None
        self._pair = self._options[scores[0, self._options].topk(2).indices].tolist()
        guide = arena.screen(torch.tensor([tokens := arena.text.encode(prompt)]), 0)
        self._gap = float((self._margins(scores) - self._margins(guide)).abs().max())
        self._gap = self._gap or floats.epsilon(torch.float32) * float(scores.abs().max())
        filler = "ok" if "ok" in arena.words.values() else next(iter(arena.words.values()))
        room = arena.text.context - len(tokens) - 1
        self._suffix = SUFFIX_WORDS if room >= SUFFIX_WORDS else 0
        fine = bool(arena.twins) and self._gap < _FINE_GAP and room >= SUFFIX_WORDS + 2 * TWIN_SLOTS
        self._slot_count = TWIN_SLOTS if fine else 0
        ending = (SEPARATOR + next(iter(arena.twins.values()), "")) * self._slot_count
        self._rebase(prompt.text.rstrip() + f" {filler}" * self._suffix + ending)
        while self._spans:
            if found := self._round():
                return found
        return None

    def _margins(self, scores: Tensor) -> Tensor:
        return (scores[:, self._pair[0]] - scores[:, self._pair[1]]).double()

    def _rebase(self, text: str) -> None:
        """Take a string as the one to change: find its whole words, and the margin's slope at each."""
        model, body = self._arena.text, text.strip()
        rendered = model.render(replace(self._original, text=text))
        encoded = model.tokenise(rendered, return_offsets_mapping=True)
        shift = rendered.rfind(body) - text.index(body)
        self._text, self._tokens = text, encoded["input_ids"]
        ends = [end - shift for _, end in encoded["offset_mapping"]]

        def spans(spellings: dict[int, str]) -> dict[int, tuple[int, int]]:
            found = {}
            for place, (token, stop) in enumerate(zip(self._tokens, ends, strict=True)):
                start = stop - len(word := spellings.get(token, ""))
                if (
                    word
                    and start >= 0
                    and text[start:stop].lower() == word.lower()
                    and not text[stop : stop + 1].isalnum()
                ):
                    found[place] = start, stop
            return found

        self._slots = dict(list(spans(self._arena.twins).items())[::-1][: self._slot_count])
        self._spans = {place: span for place, span in spans(self._arena.words).items() if place not in self._slots}
        self._in_suffix = {*self._slots, *sorted(self._spans, reverse=True)[: self._suffix]}
        self._tried.add(tuple(self._tokens))
        self._stalls = 0
        self._spend(2)
        self._margin, self._slopes = self._arena.slopes(self._tokens, self._pair)

    def _spend(self, passes: int) -> None:
        if self._passes >= self._most_passes or time.monotonic() > self._deadline:
            raise Spent
        self._passes += passes

    def _round(self) -> Chimera | None:
        fine = self._screenable(self._twin_swaps(), _BATCH)
        if fine:
            return self._weigh(fine, self._screen(fine))
        combined = [] if self._just_combined else self._screenable(self._combinations(), _BATCH // 3)
        self._just_combined = bool(combined)
        if combined:
            return self._weigh(combined, self._screen(combined))
        place, ranked, predicted, reach = self._propose()
        index = {int(self._arena.word_tokens[at]): at for at in ranked[:_LOOKED_AT].tolist()}
        candidates = self._screenable(({place: token} for token in index), _BATCH)
        self._fatigue[place] *= 1.4 if candidates else 4
        if not candidates:
            self._spend(1)
            return None
        scores, kept = self._screen(candidates), [index[each.swaps[place]] for each in candidates]
        margins = self._margins(scores)
        surprises = (margins - predicted[kept]).abs() / reach[kept].clamp(min=1e-12)
        self._curvature[place] = 1.5 * float(surprises.median())
        for candidate, margin in zip(candidates, margins.tolist(), strict=True):
            self._effects[place][candidate.swaps[place]] = margin - self._margin
        return self._weigh(candidates, scores)

    def _twin_swaps(self) -> Iterator[Swaps]:
        """Fillings of the twin slots that should cancel the margin: by the shortest steps if those reach."""
        if len(self._slots) < TWIN_SLOTS or self._stalls >= _TWIN_ROUNDS:
            return
        slots, twins = list(self._slots), len(self._arena.twins)
        yield from self._fillings(slots, min(4, twins), 2 * self._gap, max(abs(self._margin) / 2, 4 * self._gap))
        # The last slots take no long steps, which would leave none for short ones.
        yield from self._fillings(slots[_FINE_SLOTS:], twins, abs(self._margin) / 2, math.inf)

    def _fillings(self, slots: list[int], nearest: int, most_left: float, most_risk: float) -> Iterator[Swaps]:
        """Of all ways to fill the slots from the twins `nearest` to each, those predicted to leave little."""
        tokens = torch.tensor(list(self._arena.twins))
        vectors, options = self._arena.embed(tokens).cpu(), []
        left, risk = torch.tensor(self._margin), torch.tensor(0.0)
        for place in slots:
            steps = vectors - vectors[tokens == self._tokens[place]]
            lengths, kept = steps.norm(dim=1).topk(nearest, largest=False)
            options.append(tokens[kept].tolist())
            left = left[..., None] + steps[kept] @ self._slopes[place]
            risk = risk[..., None] + _TWIN_CURVATURE * self._slopes[place].norm() * lengths**2 / vectors[0].norm()
        misses = (left.abs() + risk).masked_fill_((left.abs() > most_left) | (risk > most_risk), torch.inf)
        best = misses.flatten().topk(min(_LOOKED_AT, misses.numel()), largest=False)
        for filling in np.transpose(np.unravel_index(best.indices[best.values.isfinite()].numpy(), left.shape)):
            chosen = {place: each[at] for place, each, at in zip(slots, options, filling, strict=True)}
            yield {place: token for place, token in chosen.items() if token != self._tokens[place]}

    def _combinations(self) -> Iterator[Swaps]:
        """Two measured swaps whose effects cancel the margin. Small ones at different words add up closely."""
        singles = [(place, *each) for place, effects in self._effects.items() for each in effects.items()]
        singles = sorted(singles, key=lambda single: abs(single[2]))[:_LOOKED_AT]
        effects = torch.tensor([effect for _, _, effect in singles], dtype=torch.float64)
        first, second = torch.triu_indices(len(singles), len(singles), 1)
        sizes = effects[first].abs() + effects[second].abs()
        misses = (self._margin + effects[first] + effects[second]).abs() + _OVERLAP * sizes
        close = (misses < max(abs(self._margin), 4 * self._gap)).nonzero().flatten()
        for at in close[misses[close].argsort()[:_LOOKED_AT]].tolist():
            swaps = dict(singles[int(each[at])][:2] for each in (first, second))
            if len(swaps) == 2 and len(self._swapped | (swaps.keys() - self._in_suffix)) <= SWAPPED_WORDS:
                yield swaps

    def _screenable(self, proposals: Iterable[Swaps], most: int) -> list[_Candidate]:
        """The first proposals that are new and that survive being written out and tokenised again."""
        model, found = self._arena.text, []
        for swaps in proposals:
            tokens, text = [swaps.get(place, token) for place, token in enumerate(self._tokens)], self._text
            if tuple(tokens) in self._tried or not swaps.keys() <= self._spans.keys() | self._slots.keys():
                continue
            self._tried.add(tuple(tokens))
            for place in sorted(swaps, reverse=True):
                start, stop = self._slots.get(place) or self._spans[place]
                spellings = self._arena.twins if place in self._slots else self._arena.words
                text = text[:start] + spellings[swaps[place]] + text[stop:]
            if model.tokenise(model.render(replace(self._original, text=text)))["input_ids"] == tokens:
                found.append(_Candidate(swaps, tokens, text))
            if len(found) == most:
                break
        return found

    def _screen(self, candidates: list[_Candidate]) -> Tensor:
        self._spend(len(candidates))
        shared = min(min(each.swaps) for each in candidates)
        return self._arena.screen(torch.tensor([each.tokens for each in candidates]), shared)

    def _weigh(self, candidates: list[_Candidate], scores: Tensor) -> Chimera | None:
        """Try the closest on the real backends, and move to the best if that is a gain."""
        # A tie between any two leading answers will do.
        leading, margins = scores[:, self._options].topk(2), self._margins(scores).tolist()
        misses = -leading.values.diff()[:, 0]
        order = misses.argsort().tolist()
        for row in order[:_CONFIRMED_PER_ROUND]:
            text, change = candidates[row].text, len(self._swapped_after(candidates[row])) + len(self._in_suffix)
            # One reading of the gap may be far too small, so each base that stalls takes another.
            due = self._stalls == 1 and row == order[0]
            if (due or misses[row] <= 1.5 * self._gap) and self._splits(text, margins[row]):
                found = self._arena.confirm(self._index, self._original, text, change, self._passes)
                if found:
                    return found
        best, gain = candidates[order[0]], float(misses[order[0]]) / max(abs(self._margin), 1e-30)
        self._stalls += 1
        # A base whose twins cannot cancel its margin is worth less than a slightly worse one whose twins may.
        stuck = self._slots and self._stalls > _TWIN_ROUNDS and misses[order[0]] < _NEAR
        # Close to the boundary, a small gain is not worth a new gradient.
        if stuck or gain < (0.5 if abs(self._margin) < _NEAR else 1):
            pair = self._options[leading.indices[order[0]]].tolist()
            if abs(self._margin) > _NEAR or set(pair) != set(self._pair):
                self._pair = pair
                self._effects.clear()
            for place, token in best.swaps.items():
                taken = self._effects[place].pop(token, 0.0)
                self._effects[place] = {other: effect - taken for other, effect in self._effects[place].items()}
                self._fatigue[place] = max(1.0, self._fatigue[place] * min(1.0, max(gain, 0.8)))
            self._swapped = self._swapped_after(best)
            self._rebase(best.text)
        return None

    def _swapped_after(self, candidate: _Candidate) -> set[int]:
        return self._swapped | (candidate.swaps.keys() - self._in_suffix)

    def _propose(self) -> tuple[int, Tensor, Tensor, Tensor]:
        """The word to change, its replacements from best to worst, their predicted margins and their reach."""
        may_swap = len(self._swapped) < SWAPPED_WORDS
        places = [each for each in self._spans if may_swap or each in self._swapped | self._in_suffix]
        vectors, slopes = self._arena.word_vectors, self._slopes[places]
        current = self._arena.embed(torch.tensor(self._tokens)[places]).cpu()
        predicted = self._margin + slopes @ vectors.T - (slopes * current).sum(1, keepdim=True)
        reach = slopes.norm(dim=1, keepdim=True) * torch.cdist(current, vectors)
        usual = sum(self._curvature.values()) / len(self._curvature) if self._curvature else _CURVATURE
        curvature = torch.tensor([self._curvature.get(each, usual) for each in places])[:, None]
        misses = torch.hypot(predicted, curvature * reach)
        typical = misses.kthvalue(min(_BATCH, misses.shape[1])).values
        # With a shared prefix, a word near the end is cheap to try.
        rerun = [len(self._tokens) - each * self._arena.text.continues for each in places]
        effort = torch.tensor([count**0.5 * self._fatigue[each] for each, count in zip(places, rerun, strict=True)])
        best = int((typical * effort).argmin())
        return places[best], misses[best].argsort(), predicted[best], reach[best]

    def _splits(self, text: str, screened: float) -> bool:
        self._spend(2)
        prompt = replace(self._original, text=text)
        scores = self._arena.scores(prompt)
        self._gap = max(self._gap, float((self._margins(scores) - screened).abs().max()))
        return len(set(self._arena.answers(prompt, scores))) > 1
