"""One comparison of a causal language model: teacher forcing on every prompt, then real decoding on some."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from samebits.comparison.criteria.rounding import Seen
from samebits.comparison.results import Comparison, Fault
from samebits.comparison.session import USUAL, Hearing, Session
from samebits.comparison.token_tally import TOP_K, TokenTally
from samebits.comparison.witness import Witness
from samebits.execution.lineup import Lineup
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt
from samebits.models.text import Text
from samebits.tasks.prompting import NO_TOKEN, Generate, Score, prompt_call

_RANDOM_COLUMNS = 16


class TextSession(Session):
    def __init__(
        self,
        lineup: Lineup,
        text: Text,
        prompts: Sequence[Prompt],
        new_tokens: int,
        seed: int,
        hearing: Hearing = USUAL,
    ) -> None:
        super().__init__(lineup, None, seed, hearing)
        self._text, self._prompts, self._new_tokens = text, prompts, new_tokens
        # Every prompt is checked before any work, so that a bad one cannot waste it.
        self._encoded = [text.encode(prompt, new_tokens) for prompt in prompts]
        self._choices = [text.choice_tokens(prompt) for prompt in prompts]
        self._tokens = {witness: TokenTally(text, prompts) for witness in self.tallies}
        self._generator = torch.Generator().manual_seed(seed)
        self._decoded = 0
        self._forced: dict[Witness, set[int]] = {}

    @property
    def flipped(self) -> list[int]:
        return sorted(set().union(*(tally.flips for tally in self.tallies.values())))

    def _generate(self, samples: Sequence[int], with_logits: bool) -> Generate:
        return Generate.of(self._text, 1 if self._prompts[samples[0]].alone else self._new_tokens, with_logits)

    def writing(self, samples: Sequence[int]) -> Call:
        return prompt_call(self._generate(samples, False), [self._encoded[each] for each in samples])

    def _written(self, samples: Sequence[int]) -> Tensor | None:
        """The tokens to score. A recording has scored only its own, so recordings go first and as far as they agree."""
        call = self.writing(samples)
        held: dict[Witness, Tensor] = {
            w: seen.outputs["tokens"] for w in self._recorded if (seen := w.observe(call, None, samples[0]))
        }
        if not held:
            written = next(filter(None, (each.observe(call, None, samples[0]) for each in self.witnesses)), None)
            return None if written is None else written.outputs["tokens"]
        for witness, first, second in self._pairs(held):
            self.tallies[witness].flips |= {
                samples[row] for row in (first != second).any(1).nonzero().flatten().tolist()
            }
        return _shared(list(held.values()))

    def force(self, samples: Sequence[int]) -> None:
        """Generate on the first backend that runs, and have every backend score those tokens in one pass."""
        prompts = [self._encoded[each] for each in samples]
        if (tokens := self._written(samples)) is None:
            return
        tokens = tokens[:, : int((tokens != NO_TOKEN).sum(1).max())]
        call = prompt_call(Score.of(self._text), prompts, tokens=tokens)
        seen = self.observe(call, None, samples)
        if not self.samples:
            for witness, again in self.repeat(call, None, seen).items():
                self._weigh_logits(samples, tokens, {witness: again}, None)
        logits = {witness: each.outputs[""] for witness, each in seen.items()}
        flipped = torch.zeros(len(samples), dtype=torch.bool)
        for witness, first, second in self._pairs(logits):
            tally, choices = self.tallies[witness], [self._choices[each] for each in samples]
            changed, margins, differences = self._tokens[witness].add_forced(samples, tokens, first, second, choices)
            flipped |= tally.add_answers(changed[:, None], torch.zeros(len(samples), 1), samples)
            tally.margins.extend(margins)
            tally.differences.extend(differences)
        for witness, each in logits.items():
            for sample, row in zip(samples, each, strict=True):
                prompt = self._prompts[sample]
                if prompt.choices and prompt.answer is not None:
                    witness.right += prompt.choices[int(row[0, self._choices[sample]].argmax())] == prompt.answer
                    witness.labelled += 1
        self._weigh_logits(samples, tokens, seen, flipped)
        self.samples += len(samples)

    def decode(self, samples: Sequence[int]) -> None:
        """Let every backend write its own text, a token at a time, and compare them as far as they agree."""
        if not self._decoded:
            self.court.start_afresh()
            self._forced = {witness: set(witness.errors) for witness in self.witnesses}
        self._decoded += len(samples)
        call = prompt_call(self._generate(samples, True), [self._encoded[each] for each in samples])
        able = [witness for witness in self.witnesses if witness.backend.traits.keeps_cache]
        seen = {witness: each for witness in able if (each := witness.observe(call, None, samples[0]))}
        if not seen:
            return
        written = {witness: each.outputs["tokens"] for witness, each in seen.items()}
        shared = _shared(list(written.values()))
        logits = {
            key: each.outputs["logits"].masked_fill_((shared == NO_TOKEN)[..., None], 0) for key, each in seen.items()
        }
        flipped = torch.zeros(len(samples), dtype=torch.bool)
        for witness, first, second in self._pairs(logits):
            texts = written[self.witnesses[0]], written[witness]
            changed = self._tokens[witness].add_decoded(samples, shared, first, second, *texts)
            self.tallies[witness].flips |= {samples[row] for row in changed.nonzero().flatten().tolist()}
            flipped |= changed
        cleared = {witness: self._forced[witness] for witness in seen if witness.fault is None}
        self._weigh_logits(
            samples, shared, {key: replace(seen[key], outputs={"": logits[key]}) for key in seen}, flipped
        )
        for witness, forced in cleared.items():
            if isinstance(fault := witness.fault, Fault):
                # Only a prompt that passed the reference under teacher forcing shows that decoding is to blame.
                where = "only" if fault.sample in forced else "seen"
                witness.fault = replace(fault, message=f"{fault.message} ({where} in token-by-token decoding)")

    def _pairs(self, logits: dict[Witness, Tensor]) -> list[tuple[Witness, Tensor, Tensor]]:
        first = logits.get(self.witnesses[0])
        others = ((witness, logits[witness]) for witness in self.tallies if witness in logits)
        return [(witness, first, each) for witness, each in others if first is not None and first.shape == each.shape]

    def _weigh_logits(
        self,
        samples: Sequence[int],
        tokens: Tensor,
        seen: dict[Witness, Seen],
        flipped: Tensor | None,
    ) -> None:
        """Judge, at each step, the best few logits, the one that differs most and a random few.

        `flipped` is None for a repeated run, which is judged but not counted again.
        """
        logits = [each.outputs[""] for each in seen.values()]
        if not logits:
            return
        first = logits[0]
        alike = [each for each in logits if each.shape == first.shape]
        picked = [first.topk(min(TOP_K, first.shape[-1])).indices, first.argmin(-1, keepdim=True)]
        picked += [(each.float() - first).abs_().argmax(-1, keepdim=True) for each in alike[1:]]
        picked.append(torch.randint(first.shape[-1], (*tokens.shape, _RANDOM_COLUMNS), generator=self._generator))
        columns = torch.cat(picked, -1)
        kept = {
            witness: replace(each, outputs={"": values.gather(2, columns) if values.shape == first.shape else values})
            for (witness, each), values in zip(seen.items(), logits, strict=True)
        }
        call = prompt_call(
            Score.of(self._text), [self._encoded[each] for each in samples], tokens=tokens, columns=columns
        )
        if flipped is None:
            self.court.rule(call, kept, [0], samples)
        else:
            self.weigh(call, kept, samples, flipped)

    def result(self) -> Comparison:
        plain = super().result()
        pairs = [
            replace(pair, tokens=tally.result()) for pair, tally in zip(plain.pairs, self._tokens.values(), strict=True)
        ]
        notes = [
            f"{witness.backend.label} keeps no KV cache, so its token-by-token decoding was not checked."
            for witness in self.witnesses
            if not witness.backend.traits.keeps_cache
        ]
        if self._decoded < self.samples:
            notes.append(
                f"Token-by-token decoding was compared on {self._decoded:,} of {self.samples:,} prompts; "
                "set decode (--decode) to all for the rest."
            )
        return replace(plain, answer="tokens", pairs=pairs, notes=[*plain.notes, *notes])


def _shared(texts: list[Tensor]) -> Tensor:
    """The step at which the texts part still has the same context on every backend. Later ones do not."""
    parted = torch.stack([each != texts[0] for each in texts]).any(0)
    return texts[0].masked_fill(parted.cumsum(1) - parted.long() > 0, NO_TOKEN)
