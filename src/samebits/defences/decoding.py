"""A second run of a language model's decoding, which catches up only when it is asked."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.models.hub import hub_library

CACHES = ("cache", "past_key_values")
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_PER_REPLY_TOKEN = ("decoder_input_ids", "decoder_inputs_embeds", "decoder_position_ids")
_NO_SOURCE = "The encoder must run again, and its input is missing: pass input_ids too, or use sb.exact."


def cache_in(holder: Any) -> tuple[str, Any] | None:
    """The KV cache among a call's keywords or a model's outputs, and its name."""
    found = ((name, holder.get(name)) for name in CACHES) if isinstance(holder, dict) else ()
    return next(((name, cache) for name, cache in found if cache is not None), None)


def unencoded(call: Call) -> Call:
    """The call without the encoder's outputs, which hold the served backend's rounding."""
    if call.kwargs.get("encoder_outputs") is None:
        return call
    if not call.args and call.kwargs.get("input_ids") is None:
        raise UsageError(_NO_SOURCE)
    return Call(call.args, {key: value for key, value in call.kwargs.items() if key != "encoder_outputs"})


def _encoded(output: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword that saves the next step from running the encoder, if the model has one."""
    states = output.get("encoder_last_hidden_state")
    return {} if states is None else {"encoder_outputs": (states,)}


def _per_token(step: dict[str, Any]) -> list[str]:
    """The keywords that hold a step's new tokens. With an encoder, the plain ones hold the prompt at every step."""
    reply, plain = ([key for key in keys if step.get(key) is not None] for keys in (_PER_REPLY_TOKEN, _PER_TOKEN))
    return reply or plain


class Replay:
    """The steps that the served model has taken on one cache. That cache holds its rounding, so this has its own."""

    def __init__(self, name: str) -> None:
        self.length, self._name = 0, name
        self._pending: list[dict[str, Any]] = []
        self._cache: Any = None
        self._encoded: dict[str, Any] = {}
        self._logits: Tensor | None = None

    def add(self, step: dict[str, Any]) -> None:
        # A decoding loop may write each new token into the same tensor.
        kept = {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in step.items()
            if key not in (*CACHES, "cache_position")
        }
        self._pending.append(kept)
        self.length += kept[_per_token(kept)[0]].shape[1]

    def logits(self, reference: Callable[..., Any], count: int) -> Tensor:
        """The reference's logits for the last `count` tokens."""
        if self._pending:
            last = self._pending[-1]
            joined = {key: torch.cat([each[key] for each in self._pending], 1) for key in _per_token(last)}
            keep = {"logits_to_keep": count} if "logits_to_keep" in last else {}
            output = reference(**last | joined | keep | self._encoded | {self._name: self._cache, "use_cache": True})
            self._encoded = _encoded(output)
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
            if given:
                raise UsageError("A step on a KV cache must return it with the logits, by name: use return_dict=True.")
            return output, None
        if len(call.args) > 1:
            raise UsageError("A language model's step is run again by keyword: name every argument after input_ids.")
        replay = self._known[returned[1]] = replay or Replay(returned[0])
        replay.add(dict(zip(["input_ids"], call.args, strict=False)) | dict(unencoded(call).kwargs))
        return output, replay


class _SkippedEncoder(nn.Module):
    def forward(self, input_ids: Tensor, **kwargs: Any) -> Any:
        """States of the right length, which `generate` carries along and no model reads."""
        return hub_library("transformers.modeling_outputs", "hf").BaseModelOutput(input_ids[..., None])


def _encoding_too(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The forward pass, with its own encoder's outputs in place of those that `generate` hands it."""
    encoded: dict[str, Any] = {}

    def step(*, encoder_outputs: Any, **kwargs: Any) -> Any:
        output = forward(**kwargs | encoded)
        if cache_in(output):
            encoded.update(_encoded(output))
        return output

    return step


def generate_through(
    model: Any,
    forward: Callable[..., Any],
    check: Callable[[Tensor], Tensor],
    call: Call,
    elsewhere: bool,
) -> Any:
    """Hugging Face's greedy `generate` on a call, with another forward pass, and `check` on each step's final scores.

    `elsewhere` says that `forward` runs on a backend of its own, which must then run any encoder too.
    """
    if not hasattr(model, "generation_config") or model.main_input_name != "input_ids":
        raise UsageError("Only a Hugging Face text model can generate under this defence: call it, or use sb.exact.")
    kwargs = dict(call.kwargs)
    settings = copy.deepcopy(kwargs.get("generation_config") or model.generation_config)
    settings.update(**kwargs)
    if settings.do_sample or (settings.num_beams or 1) > 1:
        raise UsageError("Only greedy tokens can be checked: pass do_sample=False and num_beams=1, or use sb.exact.")
    twin, source = copy.copy(model), {}
    if model.config.is_encoder_decoder:
        # `generate` runs the encoder by itself, and then passes on only what that gave.
        source["input_ids"] = call.args[0] if call.args else kwargs.get("input_ids", kwargs.get("inputs"))
        if source["input_ids"] is None:
            raise UsageError(_NO_SOURCE)
        if elsewhere:
            twin.get_encoder, forward = _SkippedEncoder, _encoding_too(forward)
    twin.forward = functools.wraps(model.forward)(lambda *args, **kwargs: forward(*args, **kwargs | source))
    processors = [*(kwargs.pop("logits_processor", None) or ()), lambda tokens, scores: check(scores)]
    return twin.generate(*call.args, logits_processor=processors, **kwargs)
