"""A second run of a language model's decoding, which catches up only when it is asked."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.errors import UsageError
from samebits.inputs.call import Call

CACHES = ("cache", "past_key_values")
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_REPLY = "decoder_input_ids"


def cache_in(holder: Any) -> tuple[str, Any] | None:
    """The KV cache among a call's keywords or a model's outputs, and its name."""
    found = ((name, holder.get(name)) for name in CACHES) if isinstance(holder, dict) else ()
    return next(((name, cache) for name, cache in found if cache is not None), None)


def unencoded(call: Call) -> Call:
    """The call without the encoder's outputs, which hold the served backend's rounding."""
    if call.kwargs.get("encoder_outputs") is None:
        return call
    if not call.args and call.kwargs.get("input_ids") is None:
        raise UsageError("The encoder must run again, and its input is missing: pass input_ids too, or use sb.exact.")
    return Call(call.args, {key: value for key, value in call.kwargs.items() if key != "encoder_outputs"})


class Replay:
    """The steps that the served model has taken on one cache. That cache holds its rounding, so this has its own."""

    def __init__(self, name: str) -> None:
        self.length, self._name = 0, name
        self._pending: list[dict[str, Any]] = []
        self._cache: Any = None
        self._encoded: dict[str, Any] = {}
        self._logits: Tensor | None = None

    def add(self, step: dict[str, Any]) -> None:
        self._pending.append({key: value for key, value in step.items() if key not in (*CACHES, "cache_position")})
        self.length += next(step[key] for key in (_REPLY, *_PER_TOKEN) if step.get(key) is not None).shape[1]

    def logits(self, reference: Callable[..., Any], count: int) -> Tensor:
        """The reference's logits for the last `count` tokens."""
        if self._pending:
            last = self._pending[-1]
            joined = {
                key: torch.cat([each[key] for each in self._pending], 1)
                for key in ((_REPLY,) if _REPLY in last else _PER_TOKEN)
                if last.get(key) is not None
            }
            keep = {"logits_to_keep": count} if "logits_to_keep" in last else {}
            output = reference(**last | joined | keep | self._encoded | {self._name: self._cache, "use_cache": True})
            if _REPLY in last:
                self._encoded = {"encoder_outputs": (output["encoder_last_hidden_state"],)}
            self._pending, self._cache, self._logits = [], output[self._name], output["logits"][:, -count:]
        assert self._logits is not None
        return self._logits


class Replays:
    """One replay for each live cache."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, Replay] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replays, ()

    def run(self, serve: Callable[[Call], Any], call: Call) -> tuple[Any, Replay | None]:
        """Serve a call. The replay is None unless the model decodes with a cache."""
        given = cache_in(call.kwargs)
        replay = self._known.get(given[1]) if given else None
        if given and given[1].get_seq_length() != (replay.length if replay else 0):
            raise UsageError(
                "This KV cache was filled or cut elsewhere, so its tokens cannot be run again: start a new one."
            )
        output = serve(call)
        if (returned := cache_in(output)) is None or "logits" not in output:
            return output, None
        replay = self._known[returned[1]] = replay or Replay(returned[0])
        replay.add(dict(zip(["input_ids"], call.args, strict=False)) | dict(unencoded(call).kwargs))
        return output, replay


def generate_through(
    model: Any, forward: Callable[..., Any], check: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """Hugging Face's greedy `generate`, with another forward pass, and `check` on each step's final scores."""
    settings = copy.deepcopy(kwargs.get("generation_config") or model.generation_config)
    settings.update(**kwargs)
    if settings.do_sample or (settings.num_beams or 1) > 1 or model.main_input_name != "input_ids":
        raise UsageError("Only a text model's greedy tokens can be checked: pass do_sample=False, or use sb.exact.")
    # `generate` runs an encoder by itself, and then passes on only what that gave.
    prompts = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    source = {"input_ids": prompts} if model.config.is_encoder_decoder else {}
    twin = copy.copy(model)
    twin.forward = functools.wraps(model.forward)(lambda *args, **kwargs: forward(*args, **kwargs | source))
    processors = [*(kwargs.pop("logits_processor", None) or ()), lambda tokens, scores: check(scores)]
    return twin.generate(*args, logits_processor=processors, **kwargs)
