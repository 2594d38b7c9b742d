"""Extractive question answering: the answer is the best span of the passage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits import trees
from samebits.errors import UsageError
from samebits.inputs.call import Procedure
from samebits.models.text import Text
from samebits.results import Measure
from samebits.tasks.driving import Batch
from samebits.tasks.encoding import PerToken, token_mask
from samebits.tasks.task import Task

LONGEST = 30
"""Tokens in an answer, as in BERT's SQuAD evaluation."""
NAMES = ("start_logits", "end_logits")


@dataclass(frozen=True)
class Spans(Task):
    """`start_logits` and `end_logits`, or else the first two outputs, each (samples, tokens)."""

    form = "span"
    description = "the best span of start_logits and end_logits"

    def procedure(self, text: Text) -> Procedure:
        return PerToken.of(text, NAMES)

    def required(self, outputs: trees.Leaves) -> list[str]:
        by_name = {path.rpartition(".")[2]: path for path in outputs}
        return [by_name[name] for name in NAMES] if by_name.keys() >= set(NAMES) else list(outputs)[:2]

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        logits = [outputs[path] for path in self.required(outputs)]
        if len(logits) != 2 or logits[0].ndim != 2 or logits[0].shape != logits[1].shape:
            raise UsageError(
                "A span needs start and end logits, each (samples, tokens): return both, or set another answer."
            )
        allowed = token_mask(batch.call, logits[0]).clone()
        for row, encoded in enumerate(batch.prompts):
            if not encoded.passage:
                raise UsageError(f"There is no passage to answer from in {encoded.prompt.name}: give it as text_pair.")
            allowed[row, : encoded.passage.start] = allowed[row, encoded.passage.stop :] = False
        return {
            name: values.double().masked_fill(~allowed, -torch.inf) for name, values in zip(NAMES, logits, strict=True)
        }

    def answers(self, outputs: trees.Leaves) -> Tensor:
        """(samples, 2): the first and the last token."""
        starts, ends = outputs.values()
        later_ends = functional.pad(ends, (0, LONGEST - 1), value=-torch.inf).unfold(1, LONGEST, 1)
        best = (starts[..., None] + later_ends).flatten(1).argmax(1)
        return torch.stack([best // LONGEST, best // LONGEST + best % LONGEST], 1)

    def measures(self, first: trees.Leaves, second: trees.Leaves) -> Sequence[Measure]:
        spans = torch.stack([self.answers(first), self.answers(second)])
        shared = (spans[..., 1].amin(0) - spans[..., 0].amax(0) + 1).clamp(min=0)
        lengths = (spans[..., 1] - spans[..., 0] + 1).sum(0)
        return [Measure("F1 between the answers' tokens", "mean", float((2 * shared / lengths).mean()), len(shared))]

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        if not batch.prompts:
            return super().correct(outputs, batch)
        matches = [
            encoded.excerpt(*span).strip().casefold() == encoded.prompt.answer.casefold()
            for encoded, span in zip(batch.prompts, self.answers(outputs).tolist(), strict=True)
            if encoded.prompt.answer is not None and encoded.offsets
        ]
        return torch.tensor(matches) if matches else None
