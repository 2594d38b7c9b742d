"""Numbers as the cells of a CSV file spell them."""

import re
from collections.abc import Iterable

_NUMERAL = re.compile(r"[-+\u2212]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)|true|false", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2},\d{3}")


def is_numeral(cell: str) -> bool:
    return _NUMERAL.fullmatch(cell) is not None


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some comma can only be a decimal one, and no number has a decimal point."""
    marked = [cell for cell in cells if ("," in cell or "." in cell) and is_numeral(cell)]
    return not any("." in cell for cell in marked) and not all(map(_THOUSANDS.fullmatch, marked))


def parse_numeral(cell: str, decimal_commas: bool) -> int | float:
    """Raises ValueError with what to write instead."""
    if not is_numeral(cell):
        raise ValueError("write a plain number, such as 1234.5")
    if "," in cell and not decimal_commas:
        raise ValueError("its comma may set off thousands or decimals, so write all numbers like 1234.5")
    text = {"true": "1", "false": "0"}.get(cell.lower(), cell).replace(",", ".").replace("\u2212", "-")
    return int(text) if text.lstrip("+-").isdecimal() and len(text) < 19 else float(text)
