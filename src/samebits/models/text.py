"""How a text model reads prompts."""

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal

from samebits.errors import UsageError, brief
from samebits.inputs.prompts import Prompt
from samebits.models.feeding import Feeding, cache_name, feeding_of, is_classifier, pad_token


@dataclass(frozen=True, eq=False)
class Text:
    kind: Literal["causal", "classifier", "embedding"]
    """A causal model is any that writes text, with or without an encoder."""
    tokenizer: Any
    context: int
    """The most tokens that the model takes."""
    parameters: tuple[str, ...]
    """The names that its forward pass accepts."""
    stops: tuple[int, ...] = ()
    pooling: Literal["mean", "first", "last"] = "mean"
    start: int | None = None
    """The token with which an encoder-decoder model begins its reply."""
    pad: int = 0
    feeding: Feeding = field(default_factory=Feeding)

    @classmethod
    def of(cls, module: Any, tokenizer: Any, pooling: Any, name: str) -> "Text":
        """Read it from a Hugging Face module."""
        writes = module.can_generate()
        ends = module.generation_config.eos_token_id if writes else None
        stops = tuple(ends) if isinstance(ends, list) else () if ends is None else (ends,)
        replies = writes and module.config.is_encoder_decoder
        start = module.generation_config.decoder_start_token_id if replies else None
        if replies and not isinstance(start, int):
            raise UsageError(f"{name} has no token to start its reply: set generation_config.decoder_start_token_id.")
        # XLNet has no limit, and writes that as -1.
        positions = max(getattr(module.config.get_text_config(), "max_position_embeddings", None) or 0, 0) or 2**31
        pad = pad_token(module, tokenizer, writes and not replies, stops)
        return cls(
            "causal" if writes else "classifier" if is_classifier(module) else "embedding",
            tokenizer,
            # An encoder's tokenizer knows of positions that the model reserves. A causal one's limit is only advice.
            positions if writes else min(positions, tokenizer.model_max_length),
            tuple(inspect.signature(module.forward).parameters),
            stops,
            pooling,
            start,
            pad,
            feeding_of(module, tokenizer, pad, writes),
        )

    @property
    def continues(self) -> bool:
        """Whether prompt and reply are one sequence, so that a token depends only on those before it."""
        return self.kind == "causal" and self.start is None

    @property
    def chats(self) -> bool:
        return self.kind == "causal" and bool(self.tokenizer.chat_template)

    @property
    def cache_name(self) -> str:
        return cache_name(self.parameters)

    @property
    def caveat(self) -> str | None:
        """What a comparison leaves out because the model cannot do it."""
        if self.feeding.side is None:
            return "This model cannot ignore padding, so each prompt ran alone unless padding= was set: serve it so."
        if self.continues and self.feeding.side == "right":
            return (
                "This model cannot ignore left padding, so each prompt was decoded alone unless padding=left was set."
            )
        return None

    def render(self, prompt: Prompt) -> str:
        if not self.chats:
            if prompt.before:
                raise UsageError(f"{prompt.name} is a chat, and the model has no chat template: give plain text.")
            return prompt.text
        try:
            return str(self.tokenizer.apply_chat_template(prompt.messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:
            raise UsageError(
                f"The chat template refuses {prompt.name} ({brief(error)}): correct its messages."
            ) from None

    def tokenise(self, rendered: str | list[str], **options: Any) -> Any:
        # A chat template writes the special tokens itself.
        return self.tokenizer(rendered, add_special_tokens=not self.chats, truncation=False, verbose=False, **options)

    def encode(self, prompt: Prompt, new_tokens: int = 0) -> list[int]:
        tokens: list[int] = self.tokenise(self.render(prompt))["input_ids"]
        new_tokens *= self.continues
        if not tokens or len(tokens) + max(0, new_tokens - 1) > self.context:
            more = f" and {new_tokens} new ones" if new_tokens else ""
            raise UsageError(
                f"The model takes 1 to {self.context:,} tokens, and {prompt.name} has {len(tokens):,}{more}: "
                "shorten it."
            )
        return tokens

    def choice_tokens(self, prompt: Prompt) -> list[int]:
        """The token with which each choice starts as the model's reply."""
        if self.kind != "causal" or not prompt.choices:
            return []
        spelt = [
            each if self.chats or not self.continues or prompt.text[-1].isspace() else f" {each}"
            for each in prompt.choices
        ]
        first = [each[0] for each in self.tokenizer(spelt, add_special_tokens=False)["input_ids"] if each]
        if len(set(first)) < len(prompt.choices):
            raise UsageError(
                f"The choices in {prompt.name} start with the same token and cannot be told apart: "
                "reword them, or letter them A and B."
            )
        return first
