"""Retrieval with embeddings: the answer is each sample's nearest neighbour among the others."""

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
from samebits.tasks.encoding import Embed
from samebits.tasks.task import Agreement, Task, scores

COSINE = "cosine distance"
NEW_INDEX, OLD_INDEX = (f"new queries with another neighbour on {index} index" for index in ("a new", "the old"))
_FEWEST = 3
"""With fewer samples, each has only one possible neighbour."""
_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Retrieval(Task):
    """The second backend's vectors are tried twice: as a new index, and as new queries against the first's index."""

    form = "neighbours"
    whole_set = True

    @property
    def no_margin(self) -> str:
        return "An embedding has no margin to guard or to search, as its neighbour depends on the others: use sb.exact."

    def decisions(self, outputs: trees.Leaves) -> Tensor:
        raise UsageError(self.no_margin)

    def procedure(self, text: Text) -> Procedure:
        return Embed.of(text)

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        vectors = outputs["pooler_output"] if "pooler_output" in outputs else scores(outputs)
        if vectors.shape[:1] != (len(batch.samples),):
            raise UsageError(
                f"Neighbours need a vector for each of {len(batch.samples)} samples, and the model gives "
                f"{tuple(vectors.shape)}: return them with the samples first."
            )
        return {"": functional.normalize(vectors.reshape(len(vectors), -1).double())}

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        old, new = first[""], second[""]
        # For unit vectors this equals 1 - cosine, without the cancellation.
        distances = (old - new).square().sum(1).nan_to_num(0) / 2
        measures = [
            Measure(COSINE, "largest", float(distances.max())),
            Measure(COSINE, "mean", float(distances.mean()), len(old)),
        ]
        if len(old) < _FEWEST:
            return Agreement(None, measures)
        # Which of two equal samples is found says nothing.
        expected, contents = _nearest(old, old), torch.tensor(batch.contents)
        searches: Sequence[tuple[str, Tensor]] = ((NEW_INDEX, new), (OLD_INDEX, old))
        changed = torch.zeros(len(old), dtype=torch.bool)
        for name, index in searches:
            moved = contents[expected if torch.equal(old, new) else _nearest(new, index)] != contents[expected]
            measures.append(Measure.share(name, int(moved.sum()), len(moved)))
            changed |= moved
        return Agreement(changed, measures)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        return None


def _nearest(queries: Tensor, index: Tensor) -> Tensor:
    """For each sample's unit vector in `queries`, the closest other sample in `index`."""
    nearest = []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        similarity = (queries[start : start + _QUERIES_AT_ONCE] @ index.T).nan_to_num_(-2)
        similarity.diagonal(start).fill_(-torch.inf)
        nearest.append(similarity.argmax(1))
    return torch.cat(nearest)
