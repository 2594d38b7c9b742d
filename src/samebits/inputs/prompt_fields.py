"""Which keys of a row make the model's input. A key that could be part of it is used or refused, never dropped."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samebits.errors import UsageError
from samebits.inputs.columns import find_columns, is_identifier, is_row_number, listed, plain_name
from samebits.inputs.numerals import is_numeral

CHIMERA_KEY = "samebits_chimera"
PAIRS = (
    *(("query", second) for second in ("passage", "document", "text")),
    *(("question", second) for second in ("context", "passage", "sentence")),
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    ("premise", "hypothesis"),
)
TEXT_KEYS = ("messages", "prompt", "instruction", "question", "query", "text", "sentence", "input")
"""The first that a row has is its prompt."""
PROMPT_KEYS = frozenset(TEXT_KEYS).union(*PAIRS)
_SYSTEM_KEYS = ("system", "system_prompt")
_ANSWER_KEYS = ("choices", "answer", "label", CHIMERA_KEY)
_METADATA = re.compile(
    r".*[_ ](id|idx|index)|name|source|url|licen[cs]e|author|date|timestamp|created(_at)?|split|dataset|lang(uage)?"
    r"|category|subject|topic|domain|task|type|genre|level|difficulty|tags?|notes?|comments?|remarks?|meta(data)?"
    r"|answers|labels|label_(text|name)|sentiment|target|output|response|completion|solution|reference|expected.*"
)
"""Keys that describe a row, or hold the reply that is hoped for."""


@dataclass(frozen=True)
class Fields:
    content: str | list[dict[str, str]]
    """Plain text, or the messages of a chat."""
    pair: str | None
    answers: dict[str, Any]
    """The row's choices, answer and label."""
    unused: list[str]


def is_metadata(key: str) -> bool:
    return is_identifier(key) or is_row_number(key) or _METADATA.fullmatch(plain_name(key)) is not None


def is_chat(item: object) -> bool:
    """Whether a list is the messages of one prompt, and not several prompts."""
    return isinstance(item, list) and bool(item) and isinstance(item[0], Mapping) and {"role", "content"} <= {*item[0]}


def text_candidates(keys: list[str]) -> list[str]:
    """The keys that could hold a prompt under a name of the user's own."""
    others = [key for key in keys if plain_name(key) not in (*_ANSWER_KEYS, *_SYSTEM_KEYS, "text_pair")]
    return others if len(keys) == 1 else [key for key in others if not is_metadata(key)]


def read_fields(row: Mapping[Any, Any], name: str, chosen: tuple[str, ...] = ()) -> Fields:
    """`chosen` names the prompt and its pair, and allows any other key to stay unused."""
    fields = {plain_name(key): value for key, value in row.items()}
    if len(fields) < len(row):
        raise UsageError(f"Two keys of {name} differ only in letter case or spacing: keep one.")
    if len(chosen) > 2:
        raise UsageError(f"A prompt is one text or a pair, and {listed(chosen)} are more: choose one or two columns.")
    keys = find_columns(chosen, fields, name) or _text_keys(fields, name)
    content, *second = (fields.pop(key) for key in keys)
    if not chosen and keys == ["instruction"] and isinstance(content, str):
        content = "\n\n".join([content, *_take_texts(fields, ("input", "context"), name)])
    second = second or [*_take_texts(fields, ("text_pair",), name)]
    if second and not (isinstance(second[0], str) and second[0].strip()):
        raise UsageError(f"The {keys[1]} of {name} is empty or no text: correct or remove it.")
    if not isinstance(content, str):
        content = _messages(content, name)
        # Chat data sets repeat the first request as `prompt`.
        if fields.get("prompt") in [message["content"] for message in content]:
            del fields["prompt"]
    for system in _take_texts(fields, _SYSTEM_KEYS, name):
        content = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if content[0]["role"] == "system":
            raise UsageError(f"{name} has two system messages: keep one.")
        content.insert(0, {"role": "system", "content": system})
    answers = {key: fields.pop(key) for key in _ANSWER_KEYS if key in fields}
    unused = [key for key, value in fields.items() if not _is_empty(value)]
    if not chosen and (unknown := [key for key in unused if _could_be_input(key, fields[key])]):
        raise UsageError(
            f"{name} has {listed(unknown)}, which the model would not get: put that into the prompt, "
            f"or leave it out with {' '.join(f'--column {key!r}' for key in keys)} (sb.Columns in Python)."
        )
    return Fields(content, second[0] if second else None, answers, unused)


def _text_keys(fields: dict[str, Any], name: str) -> list[str]:
    present = [key for key, value in fields.items() if value is not None]
    named = [[*pair] for pair in PAIRS if set(pair) <= set(present)] + [[key] for key in TEXT_KEYS if key in present]
    if named:
        return named[0]
    texts = text_candidates(present)
    texts = [key for key in texts if isinstance(fields[key], str) and not (texts[1:] and _is_number(fields[key]))]
    if len(texts) == 1 and fields.keys().isdisjoint(TEXT_KEYS):
        return texts
    raise UsageError(
        f"There is no prompt in {name}, which has {listed(fields) or 'no keys'}: "
        "call it prompt or messages, or name it with --column (sb.Columns in Python)."
    )


def _take_texts(fields: dict[str, Any], keys: tuple[str, ...], name: str) -> list[str]:
    taken = {key: fields.pop(key) for key in keys if not _is_empty(fields.get(key))}
    if wrong := [key for key, value in taken.items() if not isinstance(value, str)]:
        raise UsageError(f"The {wrong[0]} of {name} is no text: write it as a string.")
    return list(taken.values())


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and is_numeral(value))


def _could_be_input(key: str, value: object) -> bool:
    return key in PROMPT_KEYS or key == "text_pair" or not (is_metadata(key) or _is_number(value))


def _messages(given: object, name: str) -> list[dict[str, str]]:
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(f"There is no prompt in {name}: give text as prompt, or messages with a role and content.")
    return [_message(message, name) for message in given]


def _message(message: object, name: str) -> dict[str, str]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"There is no prompt in {name}: give text as prompt, or messages with a role and content.")
    _refuse_other_keys(message, ("role", "content"), name)
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_text_part(part, name) for part in content)
    if not isinstance(content, str):
        raise UsageError(f"A message in {name} has no text as its content: correct or remove it.")
    return {"role": message["role"], "content": content}


def _text_part(part: object, name: str) -> str:
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise UsageError(f"A message in {name} has content of type {kind!r}, and only text is read: remove it.")
    _refuse_other_keys(part, ("type", "text"), name)
    return str(part["text"])


def _refuse_other_keys(message: Mapping[Any, Any], known: tuple[str, ...], name: str) -> None:
    if others := [str(key) for key, value in message.items() if key not in known and not _is_empty(value)]:
        raise UsageError(
            f"A message in {name} has {listed(others)}, which the model would not get: "
            "write that into its content, or remove it."
        )
