"""The steps from an encoder's token states to one vector for each text, as sentence-transformers defines them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True, eq=False)
class SentenceEmbedding:
    """The steps from a text to its vector, beside the encoder."""

    pooling: tuple[PoolingMode, ...] = ("mean",)
    """The vectors of several modes are concatenated in this order."""
    include_prompt: bool = True
    """Whether the prompt's tokens are pooled too."""
    dense: tuple[nn.Module, ...] = ()
    """Applied in order to the pooled vectors, (samples, features)."""
    normalise: bool = False
    """Whether the last step scales each vector to length 1."""
    max_length: int | None = None
    """The number of tokens to which a text is cut."""
    prompt: str = ""
    """What is put before every text."""
    lower_case: bool = False

    def vectors(self, states: list[Tensor], skipped: int) -> Tensor:
        """(samples, features), from each text's (tokens, width). The first `skipped` tokens are the prompt's."""
        rows = [torch.cat([_POOLS[mode](tokens, skipped) for mode in self.pooling]) for tokens in states]
        vectors = torch.stack(rows)
        for layer in self.dense:
            weights = {name: weight.to(vectors) for name, weight in layer.named_parameters()}
            vectors = functional_call(layer, weights, vectors)
        return nn.functional.normalize(vectors) if self.normalise else vectors


def _weighted_mean(tokens: Tensor, skipped: int) -> Tensor:
    weights = torch.arange(skipped + 1, len(tokens) + 1, device=tokens.device)
    return (tokens[skipped:] * (weights / weights.sum()).to(tokens)[:, None]).sum(0)


_POOLS: dict[PoolingMode, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda tokens, skipped: tokens[skipped],
    "max": lambda tokens, skipped: tokens[skipped:].amax(0),
    "mean": lambda tokens, skipped: tokens[skipped:].mean(0),
    "mean_sqrt_len_tokens": lambda tokens, skipped: tokens[skipped:].sum(0) / math.sqrt(len(tokens) - skipped),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens, skipped: tokens[-1],
}
