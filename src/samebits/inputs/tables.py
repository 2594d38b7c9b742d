"""Rows with named columns, whatever file they came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["number", "array", "picture", "text"]
"""An array is a list of numbers. Whatever is neither numbers nor a picture counts as text."""
Row = tuple[str, dict[str, Any]]
"""A name such as `line 3`, and the cells by column."""


@dataclass(frozen=True)
class Table:
    file: Path
    kinds: dict[str, Kind]
    count: int
    rows: Callable[[list[str]], Iterator[Row]]
    """These columns as they are stored."""
    values: Callable[[list[str]], Iterator[Row]]
    """The same, with NumPy arrays for numbers. An empty cell is None."""
    index: tuple[str, ...] = ()
    """The columns that the file marks as pandas' index."""

    def columns_of(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds and name not in self.index]
