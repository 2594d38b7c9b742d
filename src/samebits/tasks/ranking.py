"""Reranking: the answer is the order in which the scores put each query's candidates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import trees
from samebits.errors import UsageError
from samebits.results import Measure
from samebits.tasks.driving import Batch
from samebits.tasks.task import Agreement, Task, scores


@dataclass(frozen=True)
class Ranking(Task):
    """One score for each sample. Text pairs with the same first text are one list, and other samples all form one.

    Scores of shape (samples, candidates) are a list for each sample.
    """

    form = "ranking"
    whole_set = True

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        if (values := scores(outputs)).shape[:1] != (len(batch.samples),) or values.ndim > 2:
            raise UsageError(
                f"A ranking needs one score, or one row of scores, for each sample, and the model gives "
                f"{tuple(values.shape)}: return the scores, or set another answer."
            )
        return {"": values.reshape(len(values), -1).double()}

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        ours, theirs = first[""], second[""]
        lists: dict[object, list[int]] = {}
        for row in range(len(ours)):
            prompt = batch.prompts[row].prompt if batch.prompts else None
            lists.setdefault(row if ours.shape[1] > 1 else prompt and prompt.pair and prompt.text, []).append(row)
        changed, measures = torch.zeros(len(ours), dtype=torch.bool), list[Measure]()
        for rows in (rows for rows in lists.values() if ours[rows].numel() > 1):
            # Equal candidates share the first one's score, so that rounding cannot make them change places.
            firsts: dict[int, int] = {}
            scored = [firsts.setdefault(batch.contents[row], row) for row in rows]
            orders = [values[scored].flatten().argsort(descending=True, stable=True) for values in (ours, theirs)]
            ranks = [order.argsort() for order in orders]
            changed[rows] = (ranks[0] != ranks[1]).view(len(rows), -1).any(1)
            measures.append(Measure.share("queries with another best result", int(orders[0][0] != orders[1][0]), 1))
            measures.append(Measure("Kendall's tau of a query's order", "smallest", _tau(*ranks)))
        return Agreement(changed if measures else None, measures)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        return None


def _tau(first: Tensor, second: Tensor) -> float:
    if torch.equal(first, second):
        return 1.0
    from scipy.stats import kendalltau

    return float(kendalltau(first.numpy(), second.numpy()).statistic)
