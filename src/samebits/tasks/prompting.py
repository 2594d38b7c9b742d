"""How a backend serves a batch of prompts: padding, neighbours, and decoding with or without a KV cache.

Calls hold `prompts`, (samples, longest) with the tokens first, and their `lengths`. Every step goes through the
backend's own forward pass, so a compiled backend generates with compiled code, which `generate` would not.
"""

from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from samebits import trees
from samebits.inputs.call import Call, Forward, Procedure
from samebits.models.text import Text

Options = Mapping[str, Any]
NO_TOKEN = -1
"""Fills a continuation after its end."""
_Writer = Generator[Tensor, Tensor, None]
"""Gives each step's logits, (samples, vocabulary), and is sent the tokens chosen from them."""


def prompt_call(procedure: Procedure, prompts: Sequence[Sequence[int]], **more: Tensor) -> Call:
    rows = pad_sequence([torch.tensor(each) for each in prompts], batch_first=True)
    return Call((), {"procedure": procedure, "prompts": rows, "lengths": torch.tensor([*map(len, prompts)]), **more})


def prompt_rows(call: Call) -> list[Tensor]:
    return [row[:length] for row, length in zip(call.kwargs["prompts"], call.kwargs["lengths"].tolist(), strict=True)]


def _field(output: Any, name: str) -> Tensor:
    if isinstance(output, Mapping):
        found: Tensor = output[name]
        return found
    return output if isinstance(output, Tensor) else getattr(output, name) if hasattr(output, name) else output[0]


@dataclass(frozen=True)
class _Batched(Procedure):
    pad: int

    def serve(self, forward: Forward, call: Call, options: Options) -> Any:
        if options.get("neighbours") != "noise":
            return self._serve(forward, call, options)
        # The same batch size and lengths, with every other prompt in turn replaced by shuffled tokens.
        prompts, odd = call.kwargs["prompts"], torch.arange(call.samples, device=call.kwargs["prompts"].device) % 2 == 1
        pool = torch.cat(prompt_rows(call))
        noise = pool[torch.randint(len(pool), prompts.shape, generator=torch.Generator().manual_seed(0))]
        variants = (Call((), {**call.kwargs, "prompts": prompts.where(kept[:, None], noise)}) for kept in (~odd, odd))
        even_run, odd_run = (self._serve(forward, each, options) for each in variants)
        for merged, other in zip(trees.tensors(even_run).values(), trees.tensors(odd_run).values(), strict=True):
            merged[1::2] = other[1::2]
        return even_run

    @abstractmethod
    def _serve(self, forward: Forward, call: Call, options: Options) -> Any: ...

    def _padded(self, rows: list[Tensor], side: str) -> tuple[Tensor, Tensor]:
        """Token ids and their attention mask."""
        ones = [torch.ones_like(each) for each in rows]
        return pad_sequence(rows, True, self.pad, side), pad_sequence(ones, True, 0, side)


@dataclass(frozen=True)
class Encode(_Batched):
    """A classifier's logits, or an embedding model's pooled vector: one row for each prompt."""

    pooling: str | None

    @classmethod
    def of(cls, text: Text) -> "Encode":
        return cls(text.pad, text.pooling if text.kind == "embedding" else None)

    def _serve(self, forward: Forward, call: Call, options: Options) -> Tensor:
        tokens, mask = self._padded(prompt_rows(call), options.get("padding", "right"))
        output = forward(Call((), {"input_ids": tokens, "attention_mask": mask}))
        if self.pooling is None:
            return _field(output, "logits")
        states = _field(output, "last_hidden_state")
        rows = [each[kept.bool().to(each.device)] for each, kept in zip(states, mask, strict=True)]
        return torch.stack(
            [each.mean(0) if self.pooling == "mean" else each[-(self.pooling == "last")] for each in rows]
        )

    def define(self, forward: Forward, call: Call) -> Tensor:
        return torch.cat([self._serve(forward, each, {}) for each in call.split(1)])


@dataclass(frozen=True)
class _Causal(_Batched):
    parameters: tuple[str, ...]
    cache_name: str
    start: int | None = field(kw_only=True, repr=False)
    """Of an encoder-decoder model's reply."""

    def _step(
        self, forward: Forward, tokens: Tensor, mask: Tensor, keep: int, options: Options, cache: Any = None
    ) -> Any:
        """The logits of at least the last `keep` tokens, and the cache. `mask` covers the cached tokens too."""
        kwargs: dict[str, Any] = {"input_ids": tokens.contiguous(), "attention_mask": mask}
        if "position_ids" in self.parameters:
            kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :].contiguous()
        # Scoring also fills a cache, so that it shares one compiled graph with the first step of decoding.
        kwargs["use_cache"] = bool(options.get("cache", True))
        if "logits_to_keep" in self.parameters and options.get("cache", True) is not None:
            # A compiler treats 1 as a constant, and would compile again for it.
            kwargs["logits_to_keep"] = max(2, keep) if cache is None else 1
        return self._forward(forward, kwargs, cache)[:2]

    def _forward(self, forward: Forward, kwargs: dict[str, Any], cache: Any) -> tuple[Tensor, Any, Any]:
        """The logits, the cache and the whole output."""
        # The first step leaves another memory layout than later ones do, which would cost one more compilation.
        for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
            if isinstance(getattr(layer, "keys", None), Tensor):
                layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
        output = forward(Call((), kwargs if cache is None else {**kwargs, self.cache_name: cache}))
        return _field(output, "logits"), getattr(output, self.cache_name, None) if kwargs["use_cache"] else None, output

    def _source(self, call: Call, options: Options) -> tuple[dict[str, Any], Tensor]:
        """An encoder-decoder model's keywords for the prompts, and the start of each reply, (samples, 1)."""
        assert self.start is not None
        tokens, mask = self._padded(prompt_rows(call), options.get("padding", "right"))
        kwargs = {"input_ids": tokens, "attention_mask": mask, "use_cache": bool(options.get("cache", True))}
        return kwargs, tokens.new_full((len(tokens), 1), self.start)


@dataclass(frozen=True)
class Score(_Causal):
    """Teacher forcing: in one pass, the logits before each of the given `tokens`, (samples, steps, vocabulary).

    Steps after a continuation's end are zero. With `columns`, (samples, steps, n), only those logits are returned.
    """

    @classmethod
    def of(cls, text: Text) -> "Score":
        return cls(text.pad, text.parameters, text.cache_name, start=text.start)

    def _serve(self, forward: Forward, call: Call, options: Options) -> Tensor:
        logits = (self._continued if self.start is None else self._replied)(forward, call, options)
        return logits.gather(2, call.kwargs["columns"]) if "columns" in call.kwargs else logits

    def _replied(self, forward: Forward, call: Call, options: Options) -> Tensor:
        forced, (kwargs, start) = call.kwargs["tokens"], self._source(call, options)
        fed = torch.cat([start, forced.where(forced != NO_TOKEN, self.pad)[:, :-1]], 1)
        logits = self._forward(forward, kwargs | {"decoder_input_ids": fed}, None)[0]
        return logits.masked_fill((forced == NO_TOKEN)[..., None].to(logits.device), 0)

    def _continued(self, forward: Forward, call: Call, options: Options) -> Tensor:
        forced, side = call.kwargs["tokens"], options.get("padding", "left")
        steps = (forced != NO_TOKEN).sum(1).tolist()
        rows = [
            torch.cat([row, more[: count - 1]])
            for row, more, count in zip(prompt_rows(call), forced, steps, strict=True)
        ]
        longest = max(map(len, rows))
        # How far from the end of its padded row each prompt's last token is.
        back = [count + (0 if side == "left" else longest - len(row)) for row, count in zip(rows, steps, strict=True)]
        logits, _ = self._step(forward, *self._padded(rows, side), max(back), options)
        result: Tensor = logits.new_zeros((*forced.shape, logits.shape[-1]))
        for row, (start, count) in enumerate(zip(back, steps, strict=True)):
            result[row, :count] = logits[row, -start:][:count]
        return result

    def define(self, forward: Forward, call: Call) -> Tensor:
        return torch.cat([self._serve(forward, each, {"cache": False}) for each in call.split(1)])


@dataclass(frozen=True)
class Generate(_Causal):
    """Greedy decoding, a token at a time: `tokens` and, on request, the `logits` behind them, as `Score` has them."""

    stops: tuple[int, ...]
    steps: int
    with_logits: bool

    @classmethod
    def of(cls, text: Text, steps: int, with_logits: bool) -> "Generate":
        return cls(text.pad, text.parameters, text.cache_name, text.stops, steps, with_logits, start=text.start)

    def _serve(self, forward: Forward, call: Call, options: Options) -> dict[str, Tensor]:
        prompts = call.kwargs["prompts"]
        tokens = prompts.new_full((len(prompts), self.steps), NO_TOKEN)
        result, live = {"tokens": tokens}, torch.ones_like(tokens[:, 0], dtype=torch.bool)
        writer = (self._continuing if self.start is None else self._replying)(forward, call, options)
        chosen: Any = None
        for step in range(self.steps):
            logits = writer.send(chosen).to(tokens.device)
            chosen = logits.argmax(1)
            tokens[live, step] = chosen[live]
            if self.with_logits:
                if not step:
                    result["logits"] = logits.new_zeros((len(tokens), self.steps, logits.shape[1]))
                result["logits"][live, step] = logits[live]
            live &= ~torch.isin(chosen, tokens.new_tensor(self.stops))
            if not live.any():
                break
        return result

    def _continuing(self, forward: Forward, call: Call, options: Options) -> _Writer:
        tokens, mask = self._padded(prompt_rows(call), options.get("padding", "left"))
        rows, cache = torch.arange(len(tokens), device=tokens.device), None
        back = mask.flip(1).argmax(1) + 1
        while True:
            fed = tokens if cache is None else tokens[:, -1:]
            logits, cache = self._step(forward, fed, mask, int(back.max()), options, cache)
            chosen = yield logits.to(tokens.device)[rows, -back]
            tokens, mask = torch.cat([tokens, chosen[:, None]], 1), torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
            back = torch.ones_like(back)

    def _replying(self, forward: Forward, call: Call, options: Options) -> _Writer:
        (kwargs, reply), cache = self._source(call, options), None
        while True:
            fed = reply if cache is None else reply[:, -1:].clone(memory_format=torch.contiguous_format)
            logits, cache, output = self._forward(forward, kwargs | {"decoder_input_ids": fed}, cache)
            if cache is not None:
                kwargs["encoder_outputs"] = (output["encoder_last_hidden_state"],)
            reply = torch.cat([reply, (yield logits[:, -1])[:, None]], 1)

    def define(self, forward: Forward, call: Call) -> dict[str, Tensor]:
        return self._serve(forward, call, {})
