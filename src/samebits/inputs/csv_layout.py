"""Find the separator and the header of a CSV file, as spreadsheets and people save it."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from samebits.inputs.columns import plain_name
from samebits.inputs.numerals import is_numeral

SEPARATORS = "\t;,|"
"""The rarer inside a cell come first, and win a tie."""
ONE_COLUMN = "\x1f"
"""A separator that text does not hold."""
_ROWS_SEEN = 200
_MAX_TITLE_ROWS = 10
_TEXT_WORD = re.compile(r"\b(prompt|text|question|quer(y|ie)|instruction|message|review|sentence|request|input)s?\b")
Line = tuple[int, list[str]]
"""The number of a row's last line, and its cells."""


@dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int
    """That of the header, or of the first row where there is none."""
    is_known: bool = False
    """Whether the header has a name that was looked for."""
    regular_rows: int = 0


def split_rows(text: str, separator: str, strict: bool = False) -> Iterator[Line]:
    """The rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t", strict=strict)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def find_layout(text: str, names: Collection[str], separators: str = SEPARATORS) -> Layout:
    """`names` are those that the header is likely to have. A cell's own commas never outvote the header's separator."""
    lines = _first_rows(text, ONE_COLUMN)
    layouts = [layout for separator in separators if (layout := _columns(text, separator, names, lines))]
    named = [number for number, cells in lines[:_MAX_TITLE_ROWS] if plain_name(cells[0]) in names]
    if named and is_column_name(lines[0][1][0]):
        # Under a line that could be the header, a name is a value unless a blank line sets it off.
        named = [number for number in named if number - 1 not in dict(lines)]
    layouts += [Layout(ONE_COLUMN, number, True) for number in named[:1]]
    if not layouts:
        return Layout(ONE_COLUMN, lines[0][0] if lines else 1)
    top = min(layout.first_line for layout in layouts)
    certain = [layout for layout in layouts if layout.is_known and layout.first_line == top]
    return max(certain or layouts, key=lambda layout: (layout.regular_rows, layout.is_known))


def is_column_name(cell: str) -> bool:
    """Whether the first cell of a file with one column reads as a name, and not as the first prompt."""
    name = plain_name(cell)
    return re.fullmatch(r"[\w-]+", name) is not None or (
        re.fullmatch(r"\w+( \w+){1,2}", name) is not None and _TEXT_WORD.search(name) is not None
    )


def _first_rows(text: str, separator: str) -> list[Line]:
    rows = []
    try:
        for row in itertools.islice(split_rows(text, separator), _ROWS_SEEN):
            rows.append(row)
    except csv.Error:
        # Under a wrong separator a quote can stay open, or a row be one huge cell.
        pass
    return rows


def _columns(text: str, separator: str, names: Collection[str], lines: list[Line]) -> Layout | None:
    """The layout with two or more columns that this separator gives, if it gives one."""
    if not (rows := _first_rows(text, separator)):
        return None

    def is_known(cells: list[str]) -> bool:
        return len(cells) > 1 and any(plain_name(cell) in names for cell in cells)

    def layout(number: int, cells: list[str]) -> Layout:
        return Layout(separator, number, is_known(cells), sum(len(row) == len(cells) for _, row in rows))

    if is_known(rows[0][1]):
        return layout(*rows[0])
    widths = Counter(len(cells) for _, cells in rows[len(rows) // 2 :])
    width = max(widths, key=lambda cells: (widths[cells], cells == len(rows[0][1]), cells))
    if width < 2 or (len(rows[0][1]) == 1 and _is_prose(lines, separator)):
        return None
    # A spreadsheet pads a title to the table's width, and pandas leaves the first name empty.
    wide = [(number, cells) for number, cells in rows if len(cells) >= width and (any(cells[1:]) or is_known(cells))]
    filled = {number for number, _ in rows}
    for place, (number, cells) in enumerate(wide[:_MAX_TITLE_ROWS]):
        # Notes such as `Exported,2025-01-31` are set off from the header by a blank row, or are narrower than it.
        is_set_off = number - 1 not in filled or all(sum(map(bool, above)) < len(cells) for _, above in wide[:place])
        if is_set_off and (is_known(cells) or _heads_numbers(cells, wide[place + 1 :])):
            return layout(number, cells)
    if wide and any(map(is_numeral, wide[0][1])):
        # That is a row of values, so a row of several cells above it is a header that is too short, and no title.
        wide = [(number, cells) for number, cells in rows if any(cells[1:])]
    return layout(*wide[0]) if wide else None


def _heads_numbers(cells: list[str], below: list[Line]) -> bool:
    if not below or not all(cells[1:]) or any(map(is_numeral, cells)):
        return False
    return 2 * sum(map(is_numeral, below[0][1])) > len(cells)


def _is_prose(lines: list[Line], separator: str) -> bool:
    """Whether this is one column of sentences, in which the separator is punctuation."""
    if separator == "\t":
        return False
    sentences = [cells[0] for _, cells in lines[1:]]
    has_numbers = any(all(map(is_numeral, sentence.split(separator))) for sentence in sentences)
    return not has_numbers and not re.search(rf"{re.escape(separator)}(?! |\d{{3}}\b)", " ".join(sentences))
