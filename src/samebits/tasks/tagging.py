"""Token classification, such as named entities: the answer is each token's tag."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import trees
from samebits.errors import UsageError
from samebits.inputs.call import Procedure
from samebits.models.text import Text
from samebits.results import Measure
from samebits.tasks.classification import Classification, smallest
from samebits.tasks.driving import Batch
from samebits.tasks.encoding import PerToken, token_mask
from samebits.tasks.task import scores

_UNLABELLED = -100
"""The label of a token that does not count, as in PyTorch's cross-entropy."""


@dataclass(frozen=True)
class Tagging(Classification):
    """Logits as (samples, tokens, tags). A position whose scores are all zero is padding."""

    form = "tags"

    def procedure(self, text: Text) -> Procedure:
        return PerToken.of(text, ("logits",))

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        if (values := scores(outputs)).ndim != 3:
            raise UsageError(
                f"The answer {self.name} needs scores of shape (samples, positions, classes), and the model gives "
                f"{tuple(values.shape)}: return its logits, or set another answer."
            )
        return {"": values.masked_fill(~token_mask(batch.call, values)[..., None], 0)}

    def margin(self, outputs: trees.Leaves) -> Tensor:
        decisions = self.decisions(outputs)
        return smallest(self._gaps(decisions, 1).masked_fill(~decisions.any(-1), torch.inf))

    def measures(self, first: trees.Leaves, second: trees.Leaves) -> Sequence[Measure]:
        changed = int((self.answers(first) != self.answers(second)).sum())
        return [Measure.share("tokens with another tag", changed, int(scores(first).any(-1).sum()))]

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        labels, answers = batch.call.labels, self.answers(outputs)
        if labels is None or labels.shape != answers.shape:
            return None
        return ((answers == labels.cpu()) | (labels.cpu() == _UNLABELLED) | ~scores(outputs).any(-1)).all(1)
