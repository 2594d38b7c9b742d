"""How a backend serves a batch of prompts in one pass: to scores, to a vector, or to scores for each token."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from samebits.inputs.call import Call, Forward
from samebits.models.feeding import padded
from samebits.models.pooling import SentenceEmbedding
from samebits.models.text import Text
from samebits.tasks.prompting import Batched, Options, output_field, prompt_rows, stacked


@dataclass(frozen=True)
class _OnePass(Batched):
    def _serve(self, forward: Forward, call: Call, options: Options) -> Any:
        tokens, mask = self._padded(prompt_rows(call), options)
        keywords = {"input_ids": tokens, "attention_mask": mask}
        if "types" in call.kwargs:
            keywords["token_type_ids"] = padded(prompt_rows(call, "types"), 0, self._side(options) or "right")[0]
        return self._read(forward(Call((), keywords)), mask.bool(), call)

    @abstractmethod
    def _read(self, output: Any, mask: Tensor, call: Call) -> Any: ...

    def define(self, forward: Forward, call: Call) -> Any:
        return stacked([self._serve(forward, alone, {}) for alone in call.split(1)])


@dataclass(frozen=True)
class Classify(_OnePass):
    """The logits, (samples, classes)."""

    @classmethod
    def of(cls, text: Text) -> "Classify":
        return cls(text.pad, feeding=text.feeding)

    def _read(self, output: Any, mask: Tensor, call: Call) -> Tensor:
        return output_field(output, "logits")


@dataclass(frozen=True)
class Embed(_OnePass):
    """One vector for each prompt, pooled as the model's settings say, unless the backend has pooled already."""

    embedding: SentenceEmbedding = field(repr=False)
    skipped: int

    @classmethod
    def of(cls, text: Text) -> "Embed":
        return cls(text.pad, text.embedding, text.unpooled_tokens, feeding=text.feeding)

    def _read(self, output: Any, mask: Tensor, call: Call) -> Tensor:
        states = output_field(output, "last_hidden_state")
        return states if states.ndim == 2 else self.embedding.vectors(_unpadded(states, mask), self.skipped)


@dataclass(frozen=True)
class PerToken(_OnePass):
    """The named outputs, each (samples, longest, ...), with the tokens first and zeros after them."""

    names: tuple[str, ...]
    per_token = True

    @classmethod
    def of(cls, text: Text, names: tuple[str, ...]) -> "PerToken":
        return cls(text.pad, names, feeding=text.feeding)

    def _read(self, output: Any, mask: Tensor, call: Call) -> dict[str, Tensor]:
        found, longest = {}, call.kwargs["prompts"].shape[1]
        for place, name in enumerate(self.names):
            rows = _unpadded(output_field(output, name, place), mask)
            found[name] = pad_sequence([*rows, rows[0].new_zeros(longest, *rows[0].shape[1:])], batch_first=True)[:-1]
        return found


def _unpadded(values: Tensor, mask: Tensor) -> list[Tensor]:
    return [row[kept] for row, kept in zip(values, mask.to(values.device), strict=True)]


def token_mask(call: Call, values: Tensor) -> Tensor:
    """Which positions of an output, (samples, positions, ...), are no padding, as far as the call tells."""
    if "lengths" in call.kwargs and call.procedure:
        mask: Any = torch.arange(values.shape[1]) < call.kwargs["lengths"][:, None]
    else:
        mask = call.kwargs.get("attention_mask")
    fits = isinstance(mask, Tensor) and mask.shape == values.shape[:2]
    return mask.bool().to(values.device) if fits else values.new_ones(values.shape[:2], dtype=torch.bool)
