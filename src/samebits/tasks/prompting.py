"""How a backend serves a batch of prompts: padding, neighbours, and decoding with or without a KV cache.

Calls hold `prompts`, (samples, longest) with the tokens first, and their `lengths`, or a sound's `features`. Every step
goes through the backend's own forward pass, so a compiled backend generates with compiled code, unlike `generate`.
"""

from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from samebits import trees
from samebits.errors import UsageError
from samebits.inputs.call import Call, Forward, Procedure
from samebits.models.feeding import Feeding, encoder_outputs, padded, position_ids
from samebits.models.text import Text

Options = Mapping[str, Any]
NO_TOKEN = -1
"""Fills a continuation after its end."""
_Writer = Generator[Tensor, Tensor, None]
"""Gives each step's logits, (samples, vocabulary), and is sent the tokens chosen from them."""


def prompt_call(procedure: Procedure, prompts: Sequence[Sequence[int]], **more: Tensor) -> Call:
    rows = pad_sequence([torch.tensor(each) for each in prompts], batch_first=True)
    return Call((), {"procedure": procedure, "prompts": rows, "lengths": torch.tensor([*map(len, prompts)]), **more})


def prompt_rows(call: Call, name: str = "prompts") -> list[Tensor]:
    return [row[:length] for row, length in zip(call.kwargs[name], call.kwargs["lengths"].tolist(), strict=True)]


def output_field(output: Any, name: str, place: int = 0) -> Tensor:
    """One output of a Hugging Face model, also where a backend returns it bare, in a tuple or as an array."""
    if isinstance(output, Mapping):
        found = output[name]
    else:
        found = output[place] if isinstance(output, list | tuple) else getattr(output, name, output)
    return found if isinstance(found, Tensor) else torch.as_tensor(found)


def stacked(outputs: list[Any]) -> Any:
    """The outputs of single prompts as those of one batch."""
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs)
    return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}


@dataclass(frozen=True)
class Batched(Procedure):
    pad: int
    feeding: Feeding = field(default_factory=Feeding, kw_only=True, repr=False)

    def serve(self, forward: Forward, call: Call, options: Options) -> Any:
        if not self._batches(options):
            return stacked([self._serve(forward, alone, options) for alone in call.split(1)])
        if options.get("neighbours") != "noise":
            return self._serve(forward, call, options)
        if "prompts" not in call.kwargs:
            raise UsageError("neighbours=noise shuffles the tokens of prompts: drop it for sounds.")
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

    def _side(self, options: Options) -> str | None:
        """The padding that was asked for, or else the one that the model honours."""
        side: str | None = options.get("padding", self.feeding.side)
        return side

    def _batches(self, options: Options) -> bool:
        """Whether prompts share a pass. If not, each runs alone."""
        return self._side(options) is not None

    def _padded(self, rows: list[Tensor], options: Options) -> tuple[Tensor, Tensor]:
        return padded(rows, self.pad, self._side(options) or "right")


@dataclass(frozen=True)
class _Causal(Batched):
    parameters: tuple[str, ...]
    cache_name: str
    start: int | None = field(kw_only=True, repr=False)
    """Of an encoder-decoder model's reply."""

    def _step(
        self, forward: Forward, tokens: Tensor, mask: Tensor, keep: int, options: Options, cache: Any = None
    ) -> Any:
        """The logits of at least the last `keep` tokens, and the cache. A given `cache` holds all but the last."""
        fed = slice(None) if cache is None or self.feeding.rereads else slice(-1, None)
        kwargs: dict[str, Any] = {"input_ids": tokens[:, fed].contiguous()}
        if cache is None or self.feeding.masks_cache:
            kwargs["attention_mask"] = mask
        if "position_ids" in self.parameters:
            kwargs["position_ids"] = position_ids(mask)[:, fed].contiguous()
        if cache is not None and "cache_position" in self.parameters:
            kwargs["cache_position"] = torch.arange(tokens.shape[1], device=tokens.device)[fed]
        # Scoring also fills a cache, so that it shares one compiled graph with the first step of decoding.
        kwargs["use_cache"] = bool(options.get("cache", True))
        if "logits_to_keep" in self.parameters and options.get("cache", True) is not None:
            # A compiler treats 1 as a constant, and would compile again for it.
            kwargs["logits_to_keep"] = max(2, keep) if cache is None else 1
        if cache is None and kwargs["use_cache"] and (empty := self.feeding.empty_cache()) is not None:
            kwargs[self.cache_name] = empty
        return self._forward(forward, kwargs, cache)[:2]

    def _forward(self, forward: Forward, kwargs: dict[str, Any], cache: Any) -> tuple[Tensor, Any, Any]:
        """The logits, the cache and the whole output."""
        # The first step leaves another memory layout than later ones do, which would cost one more compilation.
        for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
            if isinstance(getattr(layer, "keys", None), Tensor):
                layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
        kwargs = kwargs if cache is None else {**kwargs, self.cache_name: cache}
        output = forward(Call((), kwargs))
        given = None if self.feeding.cache_config is None else kwargs.get(self.cache_name)
        filled = getattr(output, self.cache_name, given) if kwargs.get("use_cache", True) else None
        return output_field(output, "logits"), filled, output

    def _source(self, call: Call, options: Options) -> tuple[dict[str, Any], Tensor]:
        """An encoder-decoder model's keywords for the prompts, and the start of each reply, (samples, 1)."""
        assert self.start is not None
        if (source := call.kwargs.get("features")) is not None:
            kwargs: dict[str, Any] = {"input_features": source}
        else:
            source, mask = self._padded(prompt_rows(call), options)
            kwargs = {"input_ids": source, "attention_mask": mask}
        # A model that does not name this keyword hands it to its encoder too, which refuses to cache.
        if not (caches := bool(options.get("cache", True))) or "use_cache" in self.parameters:
            kwargs["use_cache"] = caches
        return kwargs, torch.full((len(source), 1), self.start, device=source.device)


@dataclass(frozen=True)
class Score(_Causal):
    """Teacher forcing: in one pass, the logits before each of the given `tokens`, (samples, steps, vocabulary).

    Steps after a continuation's end are zero. With `columns`, (samples, steps, n), only those logits are returned.
    """

    @classmethod
    def of(cls, text: Text) -> "Score":
        return cls(text.pad, text.parameters, text.cache_name, start=text.start, feeding=text.feeding)

    def _serve(self, forward: Forward, call: Call, options: Options) -> Tensor:
        if self.start is not None:
            logits = self._replied(forward, call, options)
        elif self.feeding.looks_ahead:
            logits = self._stepwise(forward, call, options)
        else:
            logits = self._continued(forward, prompt_rows(call), call.kwargs["tokens"], options)
        return logits.gather(2, call.kwargs["columns"]) if "columns" in call.kwargs else logits

    def _replied(self, forward: Forward, call: Call, options: Options) -> Tensor:
        # With a cache, a decoder may expect one token at a time.
        forced, (kwargs, start) = call.kwargs["tokens"], self._source(call, {**options, "cache": False})
        fed = torch.cat([start, forced.where(forced != NO_TOKEN, self.pad)[:, :-1]], 1)
        logits = self._forward(forward, kwargs | {"decoder_input_ids": fed}, None)[0]
        return logits.masked_fill((forced == NO_TOKEN)[..., None].to(logits.device), 0)

    def _stepwise(self, forward: Forward, call: Call, options: Options) -> Tensor:
        """One pass for each step, for a model that would otherwise see the tokens that it is to predict."""
        forced, rows, steps = call.kwargs["tokens"], prompt_rows(call), []
        for tokens in forced.split(1, dim=1):
            steps.append(self._continued(forward, rows, torch.zeros_like(tokens), options))
            rows = [torch.cat([row, token[token != NO_TOKEN]]) for row, token in zip(rows, tokens, strict=True)]
        logits = torch.cat(steps, 1)
        return logits.masked_fill((forced == NO_TOKEN)[..., None].to(logits.device), 0)

    def _continued(self, forward: Forward, prompts: list[Tensor], forced: Tensor, options: Options) -> Tensor:
        side = self._side(options)
        steps = (forced != NO_TOKEN).sum(1).tolist()
        rows = [torch.cat([row, more[: count - 1]]) for row, more, count in zip(prompts, forced, steps, strict=True)]
        longest = max(map(len, rows))
        # How far from the end of its padded row each prompt's last token is.
        back = [count + (0 if side == "left" else longest - len(row)) for row, count in zip(rows, steps, strict=True)]
        logits, _ = self._step(forward, *self._padded(rows, options), max(back), options)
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
        settings = text.pad, text.parameters, text.cache_name, text.stops, steps, with_logits
        return cls(*settings, start=text.start, feeding=text.feeding)

    def _batches(self, options: Options) -> bool:
        # Right padding would lie between a prompt and its continuation, where windows and recurrent states count it.
        leaves_gap = self.start is None and self.steps > 1 and self._side(options) == "right"
        return super()._batches(options) and not leaves_gap

    def _serve(self, forward: Forward, call: Call, options: Options) -> dict[str, Tensor]:
        tokens = torch.full((call.samples, self.steps), NO_TOKEN, device=next(iter(call.tensors.values())).device)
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
        tokens, mask = self._padded(prompt_rows(call), options)
        rows, cache = torch.arange(len(tokens), device=tokens.device), None
        back = mask.flip(1).argmax(1) + 1
        while True:
            logits, cache = self._step(forward, tokens, mask, int(back.max()), options, cache)
            chosen = yield logits.to(tokens.device)[rows, -back]
            tokens, mask = torch.cat([tokens, chosen[:, None]], 1), torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
            back = torch.ones_like(back)

    def _replying(self, forward: Forward, call: Call, options: Options) -> _Writer:
        (kwargs, reply), cache = self._source(call, options), None
        while True:
            fed = reply if cache is None else reply[:, -1:].clone(memory_format=torch.contiguous_format)
            logits, cache, output = self._forward(forward, kwargs | {"decoder_input_ids": fed}, cache)
            if cache is not None:
                kwargs["encoder_outputs"] = encoder_outputs(output["encoder_last_hidden_state"])
            reply = torch.cat([reply, (yield logits[:, -1])[:, None]], 1)

    def define(self, forward: Forward, call: Call) -> dict[str, Tensor]:
        written: dict[str, Tensor] = self.serve(forward, call, {})
        return written
