"""CSV and tab-separated files as tables."""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from samebits.errors import UsageError
from samebits.inputs.columns import announce, is_row_number, plain_name
from samebits.inputs.csv_layout import ONE_COLUMN, SEPARATORS, Layout, Line, find_layout, is_column_name, split_rows
from samebits.inputs.numerals import has_decimal_commas, is_numeral, parse_numeral
from samebits.inputs.tables import Kind, Row, Table
from samebits.inputs.text_files import read_text

_ROWS_SEEN = 1000
_GROUPING = re.compile(r"(?<=\d)[\s.,'](?=\d{3}\b)")


def open_csv(file: Path, names: Collection[str], separators: str = SEPARATORS) -> Table:
    """`names` are those that the header is likely to have, in lower case."""
    text = read_text(file)
    layout = find_layout(text, names, separators)
    try:
        lines = list(split_rows(text, layout.separator))
    except csv.Error as error:
        raise UsageError(f"Cannot read {file} as CSV ({error}): save it again as CSV.") from None
    if not lines:
        raise UsageError(f"{file} is empty: write at least one row.")
    if lines[0][0] < layout.first_line:
        announce(f"The table in {file} starts on line {layout.first_line}. What is above is read as a title.")
    header, body = _split_header([line for line in lines if line[0] >= layout.first_line], layout, file)
    _check_quotes(text, layout, file)
    columns = _columns(header, body, file)

    def rows(wanted: list[str]) -> Iterator[Row]:
        for place, (number, _) in enumerate(body):
            yield f"line {number}", {name: columns[name][place] for name in wanted}

    def values(wanted: list[str]) -> Iterator[Row]:
        commas = has_decimal_commas(cell for name in wanted for cell in columns[name])
        parsed = {name: _numbers(columns[name], body, commas, f"{name} of {file}") for name in wanted}
        for place, (row_name, cells) in enumerate(rows(wanted)):
            yield row_name, {name: parsed[name][place] if cell else None for name, cell in cells.items()}

    return Table(file, {name: _kind(cells) for name, cells in columns.items()}, len(body), rows, values)


def _split_header(lines: list[Line], layout: Layout, file: Path) -> tuple[list[str], list[Line]]:
    (number, first), rest = lines[0], lines[1:]
    if not layout.is_known and first[0] and all(is_numeral(cell) for cell in first if cell):
        # pandas numbers the columns of a plain array from 0.
        counts = first == [str(place) for place in range(len(first))]
        if not counts or all(cell.lstrip("-").isdecimal() for _, cells in rest for cell in cells):
            return [f"column {place}" for place in range(1, len(first) + 1)], lines
    elif not layout.is_known and 2 * len(numbers := [cell for cell in first if is_numeral(cell)]) > len(first):
        # Columns may be named by whole numbers, such as years.
        if not all(map(str.isdecimal, numbers)):
            return [f"column {place}" for place in range(1, len(first) + 1)], lines
        announce(f"Line {number} of {file}, {', '.join(first[:4])}, is read as the names of its columns.")
    elif layout.separator == ONE_COLUMN and not (layout.is_known or is_column_name(first[0])):
        raise UsageError(
            f"{file} has no header row that is known, as line {number} is {first[0][:60]!r}: add a first line "
            "that names the columns, such as prompt, or give that line to --column if it is the header."
        )
    if not layout.is_known and len(first) == 1:
        announce(f"Line {number} of {file}, {first[0]!r}, is read as the name of its column.")
    # NumPy writes a header as a comment.
    return [first[0].removeprefix("# "), *first[1:]], rest


def _check_quotes(text: str, layout: Layout, file: Path) -> None:
    """A quote that is never closed would make one cell of all the rows after it. Spaces after a quote do no harm."""
    body, done = re.sub('" +', '"', "\n".join(text.split("\n")[layout.first_line :])), 0
    try:
        for number, _ in split_rows(body, layout.separator, strict=True):
            done = number
    except csv.Error as error:
        raise UsageError(
            f"Cannot read line {layout.first_line + done + 1} of {file} ({error}): "
            "quote the whole of a cell that holds quotes, and double those inside."
        ) from None


def _columns(header: list[str], body: list[Line], file: Path) -> dict[str, list[str]]:
    """Each column's cells. One with neither a name nor a value is a spreadsheet's padding."""
    named = max((place for place, name in enumerate(header, 1) if name), default=0)
    if long := next((number for number, cells in body if any(cells[named:])), None):
        raise UsageError(f"Line {long} of {file} has more cells than the header: quote them, or name every column.")
    columns: dict[str, list[str]] = {}
    for place, name in enumerate(header):
        cells = [row[place] if place < len(row) else "" for _, row in body]
        if not (name or any(cells)):
            continue
        name = name or (f"column {place + 1}" if columns else "")
        if plain_name(name) in map(plain_name, columns) and not is_row_number(name):
            raise UsageError(f"{file} has two columns named {name!r}: rename one.")
        columns[name] = cells
    return columns


def _kind(cells: list[str]) -> Kind:
    """By the majority, so that a typing error among numbers is reported with its line."""
    filled = [cell for cell in cells[:_ROWS_SEEN] if cell]
    return "number" if 2 * sum(is_numeral(_GROUPING.sub("", cell)) for cell in filled) > len(filled) else "text"


def _numbers(cells: list[str], body: list[Line], decimal_commas: bool, column: str) -> np.ndarray:
    numbers = []
    for cell, (line, _) in zip(cells, body, strict=True):
        try:
            numbers.append(parse_numeral(cell or "0", decimal_commas))
        except ValueError as advice:
            raise UsageError(f"Line {line} has {cell[:60]!r} in the column {column}: {advice}.") from None
    return np.array(numbers)
