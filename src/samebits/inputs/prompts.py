"""Prompts, from Python or from .txt, .jsonl and .csv files."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from samebits.errors import UsageError, brief
from samebits.inputs.columns import announce, chosen_names, listed, plain_name
from samebits.inputs.prompt_fields import CHIMERA_KEY, PROMPT_KEYS, read_fields
from samebits.inputs.sample import is_saved_chimera
from samebits.inputs.tables import read_table, read_text

SUFFIXES = (".txt", ".jsonl", ".csv")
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


def are_prompts(inputs: object) -> bool:
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs).suffix.lower() in SUFFIXES or bool(_saved_chimeras(Path(inputs)))
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    if isinstance(inputs, tuple):
        return bool(inputs) and all(isinstance(each, str) for each in inputs)
    first = first[0] if isinstance(first, list) and first else first
    return isinstance(first, str | Prompt) or (isinstance(first, Mapping) and _is_prompt_row(first))


def _is_prompt_row(row: Mapping[Any, Any]) -> bool:
    if any(isinstance(value, Tensor | np.ndarray) for value in row.values()):
        return False
    texts = {plain_name(key) for key, value in row.items() if isinstance(value, str)}
    return bool(texts & {*PROMPT_KEYS, "role"}) or any(isinstance(row.get(key), list) for key in ("prompt", "messages"))


def read_prompts(inputs: Any, limit: int | None) -> list[Prompt]:
    if isinstance(inputs, str | os.PathLike):
        items = (item for file in _saved_chimeras(Path(inputs)) or [Path(inputs)] for item in _file_items(file))
    else:
        is_one = isinstance(inputs, Mapping | Prompt) or (isinstance(inputs[0], Mapping) and "role" in inputs[0])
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


def _file_items(path: Path) -> Iterator[tuple[str, Any]]:
    if not path.is_file():
        raise UsageError(f"The inputs {path} do not exist: check the path.")
    if path.suffix.lower() == ".csv":
        rows: Iterable[tuple[int, Any]] = read_table(path, ["prompt"])
    else:
        # Not splitlines(), which also breaks at separators that a prompt may hold.
        rows = ((number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip())
    for number, row in rows:
        name = f"line {number} of {path.name}"
        if path.suffix.lower() == ".jsonl":
            yield name, _json(row, name)
        else:
            # Spaces at the end of a line or a cell cannot be seen, and would change the tokens.
            yield name, row.strip() if isinstance(row, str) else {key: cell.strip() for key, cell in row.items()}


def _json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {name} as JSON ({brief(error)}): put one whole value on each line.") from None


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
    # The Hub marks an unlabelled row with -1.
    answer = fields.answers.get("answer", None if label == -1 and "-1" not in choices else label)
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
