"""Prompts, from Python or from .txt, .jsonl and .csv files."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samebits.errors import UsageError, brief
from samebits.inputs.sample import is_saved_chimera
from samebits.inputs.tables import read_table, read_text

SUFFIXES = (".txt", ".jsonl", ".csv")
MAX_CHARACTERS = 4_000_000
CHIMERA_KEY = "samebits_chimera"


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
    keys = {"prompt", "messages", "role"}
    return isinstance(first, str | Prompt) or (
        isinstance(first, Mapping) and any(isinstance(first.get(key), str | list) for key in keys)
    )


def read_prompts(inputs: Any, limit: int | None) -> list[Prompt]:
    if isinstance(inputs, str | os.PathLike):
        items = (item for file in _saved_chimeras(Path(inputs)) or [Path(inputs)] for item in _file_items(file))
    else:
        is_one = isinstance(inputs, Mapping | Prompt) or (isinstance(inputs[0], Mapping) and "role" in inputs[0])
        items = ((f"prompt {index}", item) for index, item in enumerate([inputs] if is_one else inputs))
    prompts = [_prompt(name, item) for name, item in itertools.islice(items, limit)]
    if not prompts:
        raise UsageError(f"{inputs} holds no prompts: write at least one.")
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


def _prompt(name: str, item: Any) -> Prompt:
    if isinstance(item, Prompt):
        return item
    fields = (
        {str(key).strip().lower(): each for key, each in item.items()}
        if isinstance(item, Mapping)
        else {"prompt": item}
    )
    given = next((fields[key] for key in ("messages", "prompt", "text") if fields.get(key) is not None), None)
    if isinstance(given, str):
        prompt = Prompt(name, given)
    elif isinstance(given, list) and given and all(map(_is_message, given)):
        *before, last = ({"role": each["role"], "content": each["content"]} for each in given)
        prompt = Prompt(name, last["content"], tuple(before), last["role"])
    else:
        raise UsageError(f"There is no prompt in {name}: give text as prompt, or messages with a role and content.")
    size = sum(len(each["content"]) for each in prompt.messages)
    if not prompt.text.strip() or size > MAX_CHARACTERS:
        raise UsageError(f"The text of {name} is empty or over {MAX_CHARACTERS:,} characters: correct or remove it.")
    choices, answer = _choices(fields.get("choices"), name), fields.get("answer", fields.get("label"))
    answer = None if answer is None or not str(answer).strip() else str(answer).strip()
    if choices and answer is not None:
        answer = choices[pick(answer, choices, name)]
    return replace(prompt, choices=choices, answer=answer, alone=fields.get(CHIMERA_KEY) is True)


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in ("role", "content"))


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
