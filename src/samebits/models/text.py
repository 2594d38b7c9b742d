"""How a text model reads prompts."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal

from samebits.errors import UsageError, brief
from samebits.inputs.prompts import Prompt


def cache_name(parameters: Container[str]) -> str:
    """Transformers has used both names for the KV cache."""
    return "cache" if "cache" in parameters else "past_key_values"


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
    def pad(self) -> int:
        return next((each for each in (self.tokenizer.pad_token_id, *self.stops) if each is not None), 0)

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
