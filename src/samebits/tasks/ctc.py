"""Speech recognition with CTC: the answer is the transcript that the frames' best tokens spell."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from samebits import trees
from samebits.results import Measure
from samebits.tasks.driving import Batch
from samebits.tasks.tagging import Tagging
from samebits.tasks.task import Task, scores

_END = -1


@dataclass(frozen=True)
class Ctc(Tagging):
    """Logits as (samples, frames, tokens). The margin is the frames', which is never too wide."""

    form = "ctc:BLANK"
    blank: int = 0

    @classmethod
    def parse(cls, argument: str) -> "Ctc":
        return cls(int(argument or 0))

    @property
    def name(self) -> str:
        return f"ctc:{self.blank}" if self.blank else "ctc"

    def decisions(self, outputs: trees.Leaves) -> Tensor:
        # Another token in one frame often spells the same transcript.
        return Task.decisions(self, outputs)

    def margin(self, outputs: trees.Leaves) -> Tensor:
        return Tagging().margin(outputs)

    def _transcripts(self, outputs: trees.Leaves) -> list[Tensor]:
        logits = scores(outputs)
        spoken = (frames[frames.any(-1)].argmax(-1).unique_consecutive() for frames in logits)
        return [tokens[tokens != self.blank % logits.shape[-1]] for tokens in spoken]

    def answers(self, outputs: trees.Leaves) -> Tensor:
        whole = torch.empty(scores(outputs).shape[1], dtype=torch.long)
        return pad_sequence([whole, *self._transcripts(outputs)], batch_first=True, padding_value=_END)[1:]

    def measures(self, first: trees.Leaves, second: trees.Leaves) -> Sequence[Measure]:
        pairs = list(zip(self._transcripts(first), self._transcripts(second), strict=True))
        edits = sum(edit_distance(ours.numpy(), theirs.numpy()) for ours, theirs in pairs)
        return [Measure.share("token error rate", edits, sum(len(ours) for ours, _ in pairs))]

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        if (labels := batch.call.labels) is None or labels.ndim != 2:
            return None
        wanted = (row[(row >= 0) & (row != self.blank)] for row in labels.cpu().long())
        return torch.tensor([*map(torch.equal, self._transcripts(outputs), wanted)])


def edit_distance(first: np.ndarray, second: np.ndarray) -> int:
    """The fewest insertions, deletions and substitutions that turn one sequence into the other."""
    if np.array_equal(first, second):
        return 0
    row = places = np.arange(len(second) + 1)
    for token in first:
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (second != token))])
        row = np.minimum.accumulate(row - places) + places
    return int(row[-1])
