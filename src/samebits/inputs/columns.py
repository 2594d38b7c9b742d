"""What the names of columns, keys and arrays mean, and how a user chooses among them."""

import logging
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from samebits.errors import UsageError, printable

LABEL_NAMES = ("labels", "label", "fine_label", "y", "targets", "target")
_ROW_NUMBER = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")
_IDENTIFIER = re.compile(r"#|id|idx|index|uid|uuid|qid")


@dataclass(frozen=True, init=False)
class Columns(os.PathLike[str]):
    """Inputs from a file, of which only the named columns, keys or arrays go to the model: `--column` in Python.

    One column of text is the prompt, and two are a pair. Columns of numbers are features, in the order given.
    """

    file: str
    names: tuple[str, ...]

    def __init__(self, file: str | os.PathLike[str], *names: str) -> None:
        if not names or not all(isinstance(name, str) for name in names) or len({*map(plain_name, names)}) < len(names):
            raise UsageError(f"The columns {names!r} cannot be chosen: give one or more names, each once.")
        object.__setattr__(self, "file", os.fspath(file))
        object.__setattr__(self, "names", names)

    def __fspath__(self) -> str:
        return self.file

    def __str__(self) -> str:
        return self.file


def chosen_names(inputs: object) -> tuple[str, ...]:
    return inputs.names if isinstance(inputs, Columns) else ()


def plain_name(name: object) -> str:
    """Without the letter case and the spacing that people vary."""
    return " ".join(str(name).lower().split())


def find_columns(wanted: Iterable[str], names: Collection[str], place: object) -> list[str]:
    """The wanted names as the file spells them."""
    spellings = {plain_name(name): name for name in names}
    if missing := [name for name in wanted if plain_name(name) not in spellings]:
        raise UsageError(f"There is no column {missing[0]!r} in {place}: choose from {listed(names)}.")
    return [name if name in names else spellings[plain_name(name)] for name in wanted]


def is_row_number(name: str) -> bool:
    """Whether pandas or R wrote the column as a table's index."""
    return _ROW_NUMBER.fullmatch(plain_name(name)) is not None


def is_identifier(name: str) -> bool:
    return _IDENTIFIER.fullmatch(plain_name(name)) is not None


def listed(names: Iterable[str]) -> str:
    return printable(", ".join(name or "the unnamed column" for name in names))[:500]


@lru_cache(64)
def announce(message: str) -> None:
    """Say on standard error what part of a file the model does not get. Once, though a run reads it many times."""
    logging.getLogger("samebits").warning("%s", printable(message))
