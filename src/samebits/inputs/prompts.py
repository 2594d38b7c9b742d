"""Prompts, from Python or from a file."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from samebits.errors import UsageError, brief
from samebits.inputs.columns import announce, chosen_names, find_columns, listed
from samebits.inputs.prompt_fields import CHIMERA_KEY, is_chat, read_fields
from samebits.inputs.sample import is_saved_chimera, reading
from samebits.inputs.table_files import SUFFIXES, holds_prompts, open_table

MAX_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class Prompt:
    name: str
    text: str
    """The last message, or all there is."""
    before: tuple[dict[str, str], ...] | None = None
    """The earlier messages of a chat. None if the prompt was given as plain text."""
    role: str = "user"
    choices: tuple[str, ...] = ()
    answer: str | None = None
    alone: bool = False
    """A saved chimera, which holds for one token at batch size 1."""
    pair: str | None = None
    """A second text, such as the passage that a reranker scores against the query in `text`."""

    @property
    def messages(self) -> list[dict[str, str]]:
        return [*(self.before or ()), {"role": self.role, "content": self.text}]


def are_prompts(inputs: object, text: object) -> bool:
    """By their content. Where that leaves it open, by whether the model has a tokenizer: `text` is `Model.text`."""
    has_tokenizer = text is not None
    if isinstance(inputs, str | os.PathLike):
        if Path(inputs).is_dir() or Path(inputs).suffix.lower() not in SUFFIXES:
            return bool(_saved_chimeras(Path(inputs)))
        return holds_prompts(open_table(inputs), chosen_names(inputs), has_tokenizer)
    if isinstance(inputs, tuple):
        return has_tokenizer and bool(inputs) and all(isinstance(item, str) for item in inputs)
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    if isinstance(first, Mapping):
        return has_tokenizer and _is_prompt_row(first)
    first = first[0] if isinstance(first, list) and first and not is_chat(first) else first
    return isinstance(first, str | Prompt) or is_chat(first)


def _is_prompt_row(row: Mapping[Any, Any]) -> bool:
    has_text = any(isinstance(value, str) or is_chat(value) for value in row.values())
    return has_text and not any(isinstance(value, Tensor | np.ndarray) for value in row.values())


def read_prompts(inputs: Any, limit: int | None) -> list[Prompt]:
    if isinstance(inputs, str | os.PathLike):
        files: list[Any] = _saved_chimeras(Path(inputs)) or [inputs]
        items = (item for file in files for item in _file_items(file))
    else:
        is_one = isinstance(inputs, Mapping | Prompt) or is_chat(inputs)
        items = ((f"prompt {index}", item) for index, item in enumerate([inputs] if is_one else inputs))
    unused: dict[str, None] = {}
    prompts = [_prompt(name, item, chosen_names(inputs), unused) for name, item in itertools.islice(items, limit)]
    if not prompts:
        raise UsageError(f"{inputs} holds no prompts: write at least one.")
    if unused:
        announce(f"Not part of the prompts: {listed(unused)}.")
    return prompts


def _saved_chimeras(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.jsonl") if is_saved_chimera(file.name, ".jsonl"))


def _file_items(file: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    table = open_table(file)
    chosen = find_columns(chosen_names(file), table.kinds, table.file)
    # A text column that pandas made the index is still text that the user gave.
    wanted = [name for name, kind in table.kinds.items() if name in chosen or name not in table.index or kind == "text"]
    with reading(table.file):
        for name, row in table.rows(wanted):
            yield f"{name} of {table.file.name}", row


def _json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f'Cannot read {name} as JSON ({brief(error)}): write a list such as ["yes", "no"].') from None


def _prompt(name: str, item: Any, chosen: tuple[str, ...], unused: dict[str, None]) -> Prompt:
    """Adds to `unused` the keys that the model does not get."""
    if isinstance(item, Prompt):
        return item
    fields = read_fields(item if isinstance(item, Mapping) else {"prompt": item}, name, chosen)
    unused |= dict.fromkeys(fields.unused)
    if isinstance(fields.content, str):
        prompt = Prompt(name, fields.content)
    else:
        *before, last = fields.content
        prompt = Prompt(name, last["content"], tuple(before), last["role"])
    size = sum(len(message["content"]) for message in prompt.messages) + len(fields.pair or "")
    if not prompt.text.strip() or size > MAX_CHARACTERS:
        raise UsageError(f"The text of {name} is empty or over {MAX_CHARACTERS:,} characters: correct or remove it.")
    choices, label = _choices(fields.answers.get("choices"), name), fields.answers.get("label")
    # pandas writes the index 1 as 1.0 in a column with gaps.
    if re.fullmatch(r"\d+\.0+", str(label)) and str(label) not in choices:
        label = str(label).partition(".")[0]
    # The Hub marks an unlabelled row with -1.
    answer = fields.answers.get("answer", None if str(label) == "-1" and "-1" not in choices else label)
    answer = None if answer is None or not str(answer).strip() else str(answer).strip()
    if choices and answer is not None:
        answer = choices[pick(answer, choices, name)]
    alone = fields.answers.get(CHIMERA_KEY) is True
    return replace(prompt, choices=choices, answer=answer, alone=alone, pair=fields.pair)


def _choices(given: Any, name: str) -> tuple[str, ...]:
    if isinstance(given, str) and given.strip():
        given = _json(given, f"the choices in {name}") if given.lstrip().startswith("[") else given.split("|")
    elif given is None or isinstance(given, str):
        return ()
    choices = tuple(str(each).strip() for each in given) if isinstance(given, list | tuple) else ("",)
    if len(choices) == 1 or not all(choices):
        raise UsageError(f"The choices in {name} are not two or more words: write a list, or yes|no in a CSV cell.")
    return choices


def pick(answer: str, choices: tuple[str, ...], name: str) -> int:
    """An answer is one of the choices, in any letter case, or else its index."""
    for spell in (str, str.casefold):
        if spell(answer) in (spelt := [spell(each) for each in choices]):
            return spelt.index(spell(answer))
    if answer.isdecimal() and len(answer) < 10 and int(answer) < len(choices):
        return int(answer)
    raise UsageError(f"The answer {answer!r} in {name} is none of {', '.join(choices[:10])}: correct it.")
