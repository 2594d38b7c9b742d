"""Find a string near a prompt that splits two backends, by swapping a few words and adding a short suffix.

Each round changes one word. The gradient proposes replacements that should bring the margin to zero, a batch
screens them, and only those within the backends' gap go to the real backends.
"""

import time
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from samebits.chimeras.bench import Spent
from samebits.chimeras.results import Chimera
from samebits.chimeras.text_arena import TextArena
from samebits.inputs.prompts import Prompt

SUFFIX_WORDS = 4
SWAPPED_WORDS = 3
_BATCH = 24
_CONFIRMED_PER_ROUND = 4
_CURVATURE = 0.03
"""A first guess at a prediction's error, as a share of the most that so long a step could do."""


class WordSearch:
    def __init__(self, arena: TextArena, index: int, prompt: Prompt, most_passes: float, deadline: float) -> None:
        self._arena, self._index, self._original = arena, index, prompt
        self._most_passes, self._deadline, self._passes = most_passes, deadline, 0
        self._swapped: set[int] = set()
        self._tried: set[tuple[int, ...]] = set()
        self._curvature: dict[int, float] = {}
        self._fatigue: dict[int, float] = defaultdict(lambda: 1.0)

    def run(self) -> Chimera | None:
        arena, prompt = self._arena, self._original
        scores = arena.scores(prompt)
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
        filler = "ok" if "ok" in arena.words.values() else next(iter(arena.words.values()))
        self._suffix = SUFFIX_WORDS if len(tokens) + SUFFIX_WORDS + 1 <= arena.text.context else 0
        self._rebase(prompt.text.rstrip() + f" {filler}" * self._suffix)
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
        self._text, self._tokens, self._spans = text, encoded["input_ids"], {}
        for place, (token, (_, end)) in enumerate(zip(self._tokens, encoded["offset_mapping"], strict=True)):
            word, stop = self._arena.words.get(token, ""), end - shift
            start = stop - len(word)
            if word and start >= 0 and text[start:stop].lower() == word.lower() and not text[stop : stop + 1].isalnum():
                self._spans[place] = start, stop
        self._in_suffix = set(sorted(self._spans)[len(self._spans) - self._suffix :]) if self._suffix else set()
        self._spend(2)
        self._margin, self._slopes = self._arena.slopes(self._tokens, self._pair)

    def _spend(self, passes: int) -> None:
        if self._passes >= self._most_passes or time.monotonic() > self._deadline:
            raise Spent
        self._passes += passes

    def _round(self) -> Chimera | None:
        arena = self._arena
        place, ranked, predicted, reach = self._propose()
        start, stop = self._spans[place]
        rows, texts, kept = [], [], []
        for at in ranked.tolist():
            token = int(arena.word_tokens[at])
            row = [*self._tokens[:place], token, *self._tokens[place + 1 :]]
            if tuple(row) in self._tried or row == self._tokens:
                continue
            self._tried.add(tuple(row))
            text = self._text[:start] + arena.words[token] + self._text[stop:]
            # A word that merges with its neighbours would make another string than the one that was screened.
            if arena.text.tokenise(arena.text.render(replace(self._original, text=text)))["input_ids"] == row:
                rows, texts, kept = [*rows, row], [*texts, text], [*kept, at]
            if len(rows) == _BATCH:
                break
        self._spend(max(1, len(rows)))
        self._fatigue[place] *= 1.15 if rows else 4
        if not rows:
            return None
        scores = arena.screen(torch.tensor(rows), place)
        margins = self._margins(scores)
        self._curvature[place] = (
            float(((margins - predicted[kept]).abs() / reach[kept].clamp(min=1e-12)).median()) * 1.5
        )
        # A tie between any two leading answers will do.
        leading = scores[:, self._options].topk(2)
        misses = -leading.values.diff()[:, 0]
        order = misses.argsort().tolist()
        swapped = self._swapped | ({place} - self._in_suffix)
        for row in order[:_CONFIRMED_PER_ROUND]:
            if misses[row] <= 1.5 * self._gap and self._splits(texts[row], float(margins[row])):
                change = len(swapped) + self._suffix
                if found := arena.confirm(self._index, self._original, texts[row], change, self._passes):
                    return found
        # Close to the boundary, a small gain is not worth a new gradient.
        if misses[order[0]] < abs(self._margin) * (0.8 if abs(self._margin) < 0.1 else 1):
            self._swapped, self._pair = swapped, self._options[leading.indices[order[0]]].tolist()
            self._fatigue[place] = max(1.0, self._fatigue[place] * float(misses[order[0]]) / abs(self._margin))
            self._rebase(texts[order[0]])
        return None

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
        rerun = [len(self._tokens) - each * (self._arena.text.kind == "causal") for each in places]
        effort = torch.tensor([count**0.5 * self._fatigue[each] for each, count in zip(places, rerun, strict=True)])
        best = int((typical * effort).argmin())
        return places[best], misses[best].argsort(), predicted[best], reach[best]

    def _splits(self, text: str, screened: float) -> bool:
        self._spend(2)
        prompt = replace(self._original, text=text)
        scores = self._arena.scores(prompt)
        self._gap = max(self._gap, float((self._margins(scores) - screened).abs().max()))
        return len(set(self._arena.answers(prompt, scores))) > 1
