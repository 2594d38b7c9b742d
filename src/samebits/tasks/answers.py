"""What a model's answer is, and how close each sample is to changing it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import trees
from samebits.errors import UsageError

AnswerLike = str | Callable[[Any], Any] | None
FORMS = "argmax, topk:K, threshold:T, neighbours or none"


@dataclass(frozen=True)
class Answer:
    kind: str
    """argmax, topk, threshold, neighbours, integers or function."""
    value: float = 0
    function: Callable[[Any], Any] | None = None
    assumed: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.value}" if self.kind in ("topk", "threshold") else self.kind

    @property
    def has_margin(self) -> bool:
        return self.kind in ("argmax", "topk", "threshold")

    def of(self, outputs: trees.Leaves, structure: Callable[[], Any], samples: int) -> Tensor:
        """One row per sample. Two backends agree on a sample where its rows are equal."""
        if self.function is not None:
            parts = list(trees.leaves(self.function(structure())).values())
            if not parts:
                raise UsageError("The answer function returned nothing: return one answer for each sample.")
        elif self.kind == "integers":
            parts = [each for each in outputs.values() if _is_integer(each)]
        elif self.kind == "threshold":
            parts = [scores(outputs) > self.value]
        elif self.kind == "topk":
            parts = [self._best(scores(outputs), int(self.value)).indices.sort().values]
        else:
            parts = [scores(outputs).argmax(-1)]
        rows = (each.reshape(samples, -1) if each.numel() % samples == 0 else each.reshape(1, -1) for each in parts)
        return torch.cat([each.expand(samples, -1) for each in rows], 1)

    def margin(self, outputs: trees.Leaves, samples: int) -> Tensor | None:
        """By how much two scores must move against each other to change each sample's answer."""
        if not self.has_margin:
            return None
        values, count = scores(outputs), int(self.value) if self.kind == "topk" else 1
        if self.kind == "threshold":
            gaps = 2 * (values.double() - self.value).abs()
        else:
            best = self._best(values, count + 1).values.double()
            gaps = best[..., -2] - best[..., -1]
        return gaps.reshape(samples, -1).amin(1) if gaps.numel() % samples == 0 else None

    def correct(self, answers: Tensor, labels: Tensor) -> Tensor | None:
        """Which samples are right, if the labels have the form of this answer."""
        labels = labels.cpu().reshape(len(answers), -1)
        if self.kind == "topk" and labels.shape[1] == 1:
            return (answers == labels).any(1)
        return (answers == labels).all(1) if answers.shape == labels.shape else None

    def _best(self, values: Tensor, count: int) -> Any:
        if not values.ndim or values.shape[-1] < count:
            raise UsageError(
                f"An output of shape {tuple(values.shape)} is too small for {self.name}: set another answer."
            )
        return values.topk(count)


def _is_integer(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())


def scores(outputs: trees.Leaves) -> Tensor:
    """The output that answers are read from: the one named logits, or else the first."""
    named = [values for path, values in outputs.items() if path.rpartition(".")[2] == "logits"]
    return named[0] if named else next(iter(outputs.values()))


def parse_answer(answer: AnswerLike) -> Answer | None:
    """`"auto"` stays open until `guess_answer` has seen an output."""
    if answer is None or callable(answer):
        return None if answer is None else Answer("function", function=answer)
    kind, colon, value = str(answer).strip().lower().partition(":")
    if kind in ("auto", "argmax", "neighbours", "none") and not colon:
        return None if kind == "none" else Answer(kind)
    try:
        number = int(value) if kind == "topk" else float(value)
    except ValueError:
        number = math.nan
    if (kind == "topk" and number > 0) or (kind == "threshold" and math.isfinite(number)):
        return Answer(kind, number)
    raise UsageError(f"{answer!r} is not an answer: write {FORMS}.")


def margin_answer(answer: AnswerLike) -> Answer:
    parsed = parse_answer("argmax" if answer == "auto" else answer)
    if parsed is None or not parsed.has_margin:
        raise UsageError("This needs an answer with a margin: set answer to argmax, topk:K or threshold:T.")
    return parsed


def guess_answer(outputs: trees.Leaves, samples: int | None) -> Answer | None:
    """`samples` is None for a call without a sample axis, whose output may have any number of rows."""
    if not outputs:
        return None
    values = scores(outputs)
    if len(outputs) == 1 or "logits" in outputs:
        per_sample = values.ndim == 2 and samples in (None, len(values)) and values.shape[1] > 1
        if per_sample and values.is_floating_point():
            return Answer("argmax", assumed=True)
    return Answer("integers", assumed=True) if any(map(_is_integer, outputs.values())) else None


def embeddings(outputs: trees.Leaves, samples: int) -> Tensor:
    """Unit vectors, from a Hugging Face encoder's pooled output where there is one."""
    vectors = outputs["pooler_output"] if "pooler_output" in outputs else scores(outputs)
    return torch.nn.functional.normalize(vectors.reshape(samples, -1).double())


def nearest_neighbours(vectors: Tensor) -> Tensor:
    """For each unit vector, the index of the closest other one."""
    nearest = []
    for start in range(0, len(vectors), 256):
        similarity = vectors[start : start + 256] @ vectors.T
        similarity.diagonal(start).fill_(-torch.inf)
        nearest.append(similarity.argmax(1))
    return torch.cat(nearest)
