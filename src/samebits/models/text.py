"""How a text model reads prompts."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from samebits.errors import UsageError, brief
from samebits.inputs.prompts import Prompt, pick
from samebits.models.feeding import Feeding, cache_name, feeding_of, is_classifier, pad_token
from samebits.models.pooling import SentenceEmbedding


@dataclass(frozen=True)
class Encoded:
    """A prompt as the model takes it."""

    prompt: Prompt
    tokens: list[int]
    types: list[int] = field(default_factory=list)
    """The tokenizer's `token_type_ids`, if it makes them and the model takes them."""
    choices: list[int] = field(default_factory=list)
    """The token with which each choice starts."""
    label: int | None = None
    """The right class, or the right choice's token."""
    passage: range = range(0)
    """Where the second text lies among the tokens."""
    offsets: Sequence[tuple[int, int]] = ()
    """For a pair, where each token lies among its text's characters."""
    truncated: bool = False

    def excerpt(self, first: int, last: int) -> str:
        """The part of the second text that these tokens cover."""
        return (self.prompt.pair or "")[self.offsets[first][0] : self.offsets[last][1]]


class TokenNumbers:
    """In place of a tokenizer that is not at hand."""

    chat_template = pad_token_id = None

    @staticmethod
    def decode(tokens: Sequence[int]) -> str:
        return "".join(f"<{token}>" for token in tokens)


def head_task(module: Any) -> str | None:
    """The task of a Hugging Face text model's head, as `answer=` spells it. None if it writes, or has no head."""
    names = [kind.__name__ for kind in type(module).__mro__]
    for ending, task in (("ForTokenClassification", "tags"), ("ForQuestionAnswering", "span")):
        if any(name.removesuffix("Simple").endswith(ending) for name in names):
            return task
    return classifier_task(module.config) if is_classifier(module) else None


def classifier_task(config: Any) -> str:
    if config.num_labels == 1:
        return "regression"
    return {"regression": "regression", "multi_label_classification": "threshold:0"}.get(config.problem_type, "argmax")


def label_of(prompt: Prompt, classes: Sequence[str], choices: Sequence[int] = ()) -> int | None:
    if prompt.answer is None or not (classes or choices):
        return None
    index = pick(prompt.answer, prompt.choices if choices else tuple(classes), prompt.name)
    return choices[index] if choices else index


@dataclass(frozen=True, eq=False)
class Text:
    kind: Literal["causal", "classifier", "embedding"]
    """A causal model is any that writes text, with or without an encoder. A classifier has any other head."""
    tokenizer: Any
    context: int
    """The most tokens that the model takes."""
    parameters: tuple[str, ...]
    """The names that its forward pass accepts."""
    stops: tuple[int, ...] = ()
    embedding: SentenceEmbedding = field(default_factory=SentenceEmbedding)
    start: int | None = None
    """The token with which an encoder-decoder model begins its reply."""
    pad: int = 0
    feeding: Feeding = field(default_factory=Feeding)

    @classmethod
    def of(cls, module: Any, tokenizer: Any, embedding: SentenceEmbedding | None, name: str) -> "Text":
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
            "causal" if writes else "classifier" if head_task(module) else "embedding",
            tokenizer,
            # An encoder's tokenizer knows of positions that the model reserves. A causal one's limit is only advice.
            positions if writes else min(positions, tokenizer.model_max_length),
            tuple(inspect.signature(module.forward).parameters),
            stops,
            embedding or SentenceEmbedding(),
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

    @property
    def unpooled_tokens(self) -> int:
        """How many tokens at the start of every text an embedding model leaves out of its pooling."""
        if self.embedding.include_prompt or not self.embedding.prompt:
            return 0
        tokens = self.tokenise(self.embedding.prompt)["input_ids"]
        return len(tokens) - (tokens[-1] in self.tokenizer.all_special_ids)

    def pooled_only(self) -> "Text":
        """With a single plain pooling step, and nothing before or after it."""
        modes = [mode for mode in self.embedding.pooling if mode in ("cls", "lasttoken")]
        return replace(self, embedding=SentenceEmbedding((modes[0],) if modes else ("mean",)))

    def render(self, prompt: Prompt) -> str:
        if not self.chats:
            if prompt.before:
                raise UsageError(f"{prompt.name} is a chat, and the model has no chat template: give plain text.")
            text = self.embedding.prompt + prompt.text
            return text.lower() if self.embedding.lower_case else text
        try:
            return str(self.tokenizer.apply_chat_template(prompt.messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:
            raise UsageError(
                f"The chat template refuses {prompt.name} ({brief(error)}): correct its messages."
            ) from None

    def tokenise(self, rendered: str | list[str], **options: Any) -> Any:
        # A chat template writes the special tokens itself.
        return self.tokenizer(rendered, add_special_tokens=not self.chats, truncation=False, verbose=False, **options)

    def read(self, prompt: Prompt, new_tokens: int = 0, classes: Sequence[str] = ()) -> Encoded:
        if prompt.pair is not None and self.kind != "classifier":
            raise UsageError(
                f"There is a second text in {prompt.name}, and this model takes one: join the two, or give each as a "
                "prompt of its own."
            )
        paired = (
            {} if prompt.pair is None else {"text_pair": prompt.pair, "return_offsets_mapping": self.tokenizer.is_fast}
        )
        found = self.tokenise(self.render(prompt), **paired)
        if truncated := len(found["input_ids"]) > (self.embedding.max_length or math.inf):
            found = self.tokenizer(self.render(prompt), truncation=True, max_length=self.embedding.max_length)
        tokens, choices = found["input_ids"], self.choice_tokens(prompt)
        self._require_fit(prompt, tokens, new_tokens)
        second = [place for place, text in enumerate(found.sequence_ids()) if text] if "offset_mapping" in found else []
        return Encoded(
            prompt,
            tokens,
            found.get("token_type_ids", []) if self.kind != "causal" and "token_type_ids" in self.parameters else [],
            choices,
            label_of(prompt, classes, choices),
            range(second[0], second[-1] + 1) if second else range(0),
            found.get("offset_mapping", ()),
            truncated,
        )

    def encode(self, prompt: Prompt, new_tokens: int = 0) -> list[int]:
        return self.read(prompt, new_tokens).tokens

    def _require_fit(self, prompt: Prompt, tokens: list[int], new_tokens: int) -> None:
        new_tokens *= self.continues
        if not tokens or len(tokens) + max(0, new_tokens - 1) > self.context:
            more = f" and {new_tokens} new ones" if new_tokens else ""
            raise UsageError(
                f"The model takes 1 to {self.context:,} tokens, and {prompt.name} has {len(tokens):,}{more}: "
                "shorten it."
            )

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
