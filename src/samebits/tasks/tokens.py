"""How two backends' next-token distributions compare, and where their texts part."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.results import Measure

TOP_K = 5
KL, SAME_TOP, DECODED = "KL divergence", f"steps with the same top {TOP_K}", "decoded texts that differ"
SAME_TOKEN = "steps with the same top token"


@dataclass(frozen=True)
class Divergence:
    """Where two backends first part on one prompt."""

    index: int
    prompt: str
    how: str
    """decoding (each wrote its own text), teacher forcing, or choices."""
    step: int
    margin: float | None
    """Between the first backend's two best logits at that step."""
    shared: str
    first: str
    second: str


@dataclass(frozen=True)
class Tokens:
    """A language model's next-token distributions, over the whole vocabulary."""

    steps: int
    decoded: int
    """Prompts on which both backends also decoded token by token."""
    mean_kl: float
    max_kl: float
    top_5_agreement: float
    """The share of steps with the same five best tokens."""
    divergences: list[Divergence]

    @classmethod
    def of(cls, measures: Sequence[Measure], divergences: list[Divergence]) -> "Tokens | None":
        found = {(measure.name, measure.kind): measure for measure in measures}
        if (mean := found.get((KL, "mean"))) is None:
            return None
        decoded = found[DECODED, "share"].total if (DECODED, "share") in found else 0
        largest, agreement = found[KL, "largest"].value, found[SAME_TOP, "share"].value
        return cls(mean.total, decoded, mean.value, largest, agreement, divergences)


def compare_steps(first: Tensor, second: Tensor) -> tuple[Tensor, list[Measure]]:
    """From logits as (steps, vocabulary): the first backend's margin at each step, and the measures."""
    best = [logits.topk(min(TOP_K, logits.shape[1])) for logits in (first, second)]
    same_top = int((best[0].indices.sort().values == best[1].indices.sort().values).all(1).sum())
    divergence = kl_divergence(first, second)
    return best[0].values[:, 0] - best[0].values[:, 1], [
        Measure(KL, "largest", float(divergence.max())),
        Measure(KL, "mean", float(divergence.mean()), len(first)),
        Measure.share(SAME_TOKEN, int((first.argmax(1) == second.argmax(1)).sum()), len(first)),
        Measure.share(SAME_TOP, same_top, len(first)),
    ]


def widened(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """In float32 or wider. Narrowing float64 logits could make a tie, and hide a changed token."""
    dtype = torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32
    return first.to(dtype), second.to(dtype)


def kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first ‖ second) at each step, from the differences, as two log-softmaxes would drown it in rounding."""
    weights = first.softmax(1)
    shift = (second - first).nan_to_num_(0)
    shift -= (weights * shift).sum(1, keepdim=True)
    small = shift.abs() < 1e-2
    # exp(s) - 1 - s, by its series where the subtraction would cancel.
    excess = torch.where(small, shift * shift * (0.5 + shift / 6), shift.clamp(max=80).expm1() - shift)
    return (weights * excess).sum(1).double().log1p()
