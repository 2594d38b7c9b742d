"""How a Hugging Face text model must be fed: which padding it honours, and what a cached step takes.

Nothing here knows an architecture by name. It is read from the model, or tried on a float32 copy.
"""

import inspect
import warnings
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from samebits import ambient, torch_private
from samebits.errors import optional_module
from samebits.models.copying import private_copy

Side = Literal["left", "right"]
_CACHE_NAMES = ("cache", "cache_params", "state", "past_buckets_states")
_LIBRARIES = ("torch.", "transformers.", "peft.", "accelerate.")
_LEAK = 1e-4
"""A change of this share of the largest output is more than float32's rounding of a few tokens."""


@dataclass(frozen=True)
class Feeding:
    side: Side | None = "right"
    """Where padding leaves a prompt's outputs as they are alone. None if it does so on neither side."""
    looks_ahead: bool = False
    """Whether later tokens change earlier logits, so that one pass cannot score a whole continuation."""
    masks_cache: bool = True
    """Whether a cached step takes a mask over the cached tokens. A recurrent state has none to mask."""
    rereads: bool = False
    """Whether a cached step takes the whole text, and cuts off the cached part itself."""
    cache_config: Any = None
    """The configuration to make a cache from, for a model that fills the one it is given and returns none."""

    def empty_cache(self) -> Any:
        if self.cache_config is None:
            return None
        return optional_module("transformers", "hf").DynamicCache(config=self.cache_config)


def encoder_outputs(states: Tensor) -> Any:
    """An encoder's last hidden states, (samples, tokens, width), as its decoder takes them back."""
    # This class has the fields of the plain one too.
    return optional_module("transformers.modeling_outputs", "hf").MoEModelOutput(last_hidden_state=states)


def cache_name(parameters: Container[str]) -> str:
    """The keyword for the KV cache or the recurrent state, which varies with the model and the release."""
    return next((name for name in _CACHE_NAMES if name in parameters), "past_key_values")


def padded(rows: Sequence[Tensor], pad: int, side: str) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask, each (samples, longest)."""
    ones = [torch.ones_like(row) for row in rows]
    return pad_sequence(list(rows), True, pad, side), pad_sequence(ones, True, 0, side)


def position_ids(mask: Tensor) -> Tensor:
    """Each token's position when padding is not counted."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def pad_token(module: Any, tokenizer: Any, continues: bool, stops: Sequence[int]) -> int:
    """The token to pad with. It is the tokenizer's for a model that continues a text, as in `generate`.

    Other models look for their configuration's, to count positions or to find a text's last token.
    """
    tokens = (*(() if continues else (_configured_pad(module),)), tokenizer.pad_token_id, *stops)
    return next((token for token in tokens if _embeds(module, token)), 0)


def feeding_of(module: Any, tokenizer: Any, pad: int, writes: bool) -> Feeding:
    """Only Transformers' own architectures are excused from padding: in other code, a leak may be the fault sought."""
    if writes and module.config.is_encoder_decoder:
        return Feeding()
    usual = _cached_steps(module) if writes else Feeding()
    parts = list(module.get_decoder().modules() if writes else module.modules())
    causal = any(getattr(part, "is_causal", False) is True for part in parts)
    if causal and is_classifier(module) and not _embeds(module, _configured_pad(module)):
        return replace(usual, side=None)
    # Attention alone, with a mask and positions, has no excuse either. That spares most large models the trial.
    attends_only = causal and not any(isinstance(part, nn.Conv1d) for part in parts)
    if attends_only and not module.config.is_encoder_decoder and _takes(module, "position_ids"):
        return usual
    return _tried(module, tokenizer, pad, writes, usual) if _is_unmodified(module) else usual


def is_classifier(module: Any) -> bool:
    return any(base.__name__.endswith("ForSequenceClassification") for base in type(module).__mro__)


def _takes(module: Any, keyword: str) -> bool:
    return keyword in inspect.signature(module.forward).parameters


def _configured_pad(module: Any) -> int | None:
    return getattr(module.config.get_text_config(), "pad_token_id", None)


def _embeds(module: Any, token: int | None) -> bool:
    size = getattr(module.config.get_text_config(), "vocab_size", None)
    return isinstance(token, int) and token >= 0 and (size is None or token < size)


def _is_unmodified(module: Any) -> bool:
    """Whether only the libraries' own code runs in its forward pass."""
    code = [function for part in module.modules() for function in (part.forward, *torch_private.forward_hooks(part))]
    homes = (getattr(getattr(function, "func", function), "__module__", None) or "" for function in code)
    attention = module.config._attn_implementation or "eager"
    return all(home.startswith(_LIBRARIES) for home in homes) and attention in ("eager", "sdpa")


def _cached_steps(module: Any) -> Feeding:
    """What `generate` would pass in a cached step."""
    ones = torch.ones(1, 2, dtype=torch.long)
    # Releases that still have `cache_params` tell a cached step by arguments that they need a real cache for.
    feeding = Feeding("left", masks_cache=not _takes(module, "cache_params"))
    if _takes(module, "cache"):
        with suppress(Exception):
            step = module.prepare_inputs_for_generation(
                ones, attention_mask=ones, next_sequence_length=1, use_cache=True, is_first_iteration=False
            )
            return replace(
                feeding, masks_cache=step.get("attention_mask") is not None, rereads=step["input_ids"].shape[1] > 1
            )
    return feeding


def _tried(module: Any, tokenizer: Any, pad: int, writes: bool, usual: Feeding) -> Feeding:
    """Run short texts alone, padded on each side and, if the model writes, with more tokens after them."""
    with warnings.catch_warnings(action="ignore"), ambient.seeded(0), ambient.uncompiled(), torch.no_grad():
        try:
            # Some models change their own weights or layers in a first pass.
            twin: Any = private_copy(module, torch.float32).eval().requires_grad_(False)
            texts = [text.to(twin.device) for text in _texts(tokenizer)]
            alone = [_outputs(twin, [text], pad, "right", writes)[0] for text in texts]
            returns_cache = not writes or "cache" in twin(input_ids=texts[0][None], use_cache=True, return_dict=True)
        except Exception:
            # The comparison itself reports what does not run.
            return usual

        def unchanged(rows: list[Tensor], side: Side) -> bool:
            try:
                outputs = _outputs(twin, rows, pad, side, writes)
            except Exception:
                # They ran alone, so it is the batch that the model refuses.
                return False
            return all(map(_starts_with, outputs, alone))

        sides: tuple[Side, Side] = ("left", "right") if writes else ("right", "left")
        honoured = (side for side in sides if unchanged(texts, side))
        side = next((side for side in honoured if not _reads_padding(twin, texts, pad, side, writes)), None)
        looks_ahead = writes and not unchanged([torch.cat(texts)], "right")
    needs_cache = _takes(module, "cache") and not returns_cache and not looks_ahead
    config = module.config.get_text_config(decoder=True) if needs_cache else None
    return replace(usual, side=side, looks_ahead=looks_ahead, cache_config=config)


def _reads_padding(module: Any, rows: list[Tensor], pad: int, side: Side, writes: bool) -> bool:
    """Whether the outputs have a gradient by the padding's embeddings, which shows a leak as small as rounding."""
    padding, embedded = padded(rows, pad, side)[1] == 0, list[Tensor]()

    def watch(_layer: nn.Module, _inputs: Any, vectors: Tensor) -> Tensor:
        embedded.append(vectors.detach().requires_grad_())
        return embedded[-1].clone()

    # Some models have no such embeddings or no backward pass, which shows no leak.
    with suppress(Exception), module.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        outputs = torch.cat(_outputs(module, rows, pad, side, writes))
        slopes = torch.autograd.grad(outputs, embedded[0], torch.randn_like(outputs))[0]
        return bool((slopes[padding].abs() > 0).any())
    return False


def _texts(tokenizer: Any) -> list[Tensor]:
    """Texts of odd and even lengths, in ordinary tokens and with whatever the tokenizer puts around a text."""
    special, size = set(tokenizer.all_special_ids), tokenizer.vocab_size
    tokens = [token for token in range(size // 4, size, max(1, size // 32)) if token not in special]
    parts = tokens[:4], tokens[4:9], tokens[9:20]
    return [torch.tensor(tokenizer(tokenizer.decode(part))["input_ids"]) for part in parts]


def _outputs(module: Any, rows: list[Tensor], pad: int, side: Side, writes: bool) -> list[Tensor]:
    """Each row's outputs without its padding: (tokens, values), or a classifier's (classes,)."""
    tokens, mask = padded(rows, pad, side)
    positions = {"position_ids": position_ids(mask)} if writes and _takes(module, "position_ids") else {}
    output = module(input_ids=tokens, attention_mask=mask, **positions, return_dict=True)
    if is_classifier(module):
        return list(output["logits"])
    values = next(output[name] for name in ("logits", "start_logits", "last_hidden_state") if name in output)
    return [row[kept.bool()] for row, kept in zip(values, mask, strict=True)]


def _starts_with(values: Tensor, expected: Tensor) -> bool:
    """Whether they agree within rounding. Values that are not finite show no leak."""
    return not bool((values[: len(expected)] - expected).abs().max() > _LEAK * expected.abs().max())
