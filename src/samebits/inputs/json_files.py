"""A JSON array, or JSON Lines, as a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import UsageError, brief
from samebits.inputs.prompt_fields import is_chat
from samebits.inputs.tables import Kind, Row, Table
from samebits.inputs.text_files import read_text

_VALUE_START = re.compile(r"\S")


def open_json(file: Path) -> Table:
    items = [(name, _as_row(item)) for name, item in _items(file)]
    kinds: dict[str, Kind] = {}
    for _, row in items:
        kinds |= {key: _kind(cell) for key, cell in row.items() if key not in kinds and cell is not None}

    def rows(wanted: list[str]) -> Iterator[Row]:
        return ((name, {key: row[key] for key in wanted if key in row}) for name, row in items)

    def values(wanted: list[str]) -> Iterator[Row]:
        # JSON writes 1.0 as 1, so a column has one type only when all its rows are taken together.
        floats = {key for key in wanted if any(np.array(row.get(key)).dtype.kind == "f" for _, row in items)}
        for name, row in items:
            yield name, {key: _array(row.get(key), key in floats, f"{key} in {name} of {file}") for key in wanted}

    return Table(file, kinds, len(items), rows, values)


def _items(file: Path) -> list[tuple[str, Any]]:
    """The content decides, since pandas and the Hub's library also write JSON Lines to a `.json` file."""
    items = list(_values(read_text(file), file))
    if len(items) != 1:
        return items
    whole = items[0][1]
    if isinstance(whole, dict) and len(whole) == 1 and isinstance(inner := next(iter(whole.values())), list):
        whole = inner if _kind(inner) == "text" else whole
    if is_chat(whole) or not isinstance(whole, list):
        return items
    if file.suffix.lower() != ".json" and not all(isinstance(item, dict) for item in whole):
        return items
    return [(f"item {place}", item) for place, item in enumerate(whole, 1)]


def _values(text: str, file: Path) -> Iterator[tuple[str, Any]]:
    decoder, line, counted, end = json.JSONDecoder(object_pairs_hook=_unique), 1, 0, 0
    while start := _VALUE_START.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"Cannot read line {line} of {file.name} as JSON ({brief(error)}): "
                "write one array, or one whole value on each line."
            ) from None
        yield f"line {line}", value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} comes twice")
    return row


def _as_row(item: Any) -> dict[str, Any]:
    return item if isinstance(item, dict) else {"prompt" if _kind(item) == "text" else "values": item}


def _kind(cell: Any) -> Kind:
    inner = cell
    while isinstance(inner, list) and inner:
        inner = inner[0]
    if not isinstance(inner, int | float):
        return "text"
    return "array" if isinstance(cell, list) else "number"


def _array(cell: Any, is_float: bool, place: str) -> np.ndarray | None:
    if cell is None:
        return None
    if (array := np.array(cell)).dtype.kind not in "biuf":
        raise UsageError(f"The {place} is {cell!r:.60}: write numbers.")
    return array.astype(np.float64) if is_float else array
