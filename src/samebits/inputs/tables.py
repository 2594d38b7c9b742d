"""Read a CSV table as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from samebits.errors import UsageError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UsageError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB: split it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text: save it again with that encoding.")
    return _unfenced(text)


def _unfenced(text: str) -> str:
    """Without the Markdown fence around a file that was pasted from a page or a chat. Lines keep their numbers."""
    first, _, rest = text.strip().partition("\n")
    inside, _, last = rest.rpartition("\n")
    if re.fullmatch(r"(```+|~~~+) ?\w*\s*", first) and re.fullmatch(r"\s*(```+|~~~+)", last):
        return text[: text.index(first)] + "\n" + inside
    return text


def _reader(text: str, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict)


def _check_quotes(text: str, delimiter: str, header_line: int, path: Path) -> None:
    """A quote that is never closed would make one cell of all the rows after it. Spaces after a quote do no harm."""
    body = re.sub('" +', '"', "\n".join(text.split("\n")[header_line:]))
    reader, done = _reader(body, delimiter, strict=True), 0
    try:
        for _ in reader:
            done = reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"Cannot read line {header_line + done + 1} of {path} ({error}): "
            "quote the whole of a cell that holds quotes, and double those inside."
        ) from None


def read_table(path: Path, columns: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Line number and cells of each row under the first row that names all `columns`, in any letter case."""
    text = read_text(path)
    try:
        for delimiter in ",;\t|":
            reader = _reader(text, delimiter)
            headers = ([cell.strip().lower() for cell in row] for row in reader)
            header = next((names for names in headers if set(columns) <= set(names)), None)
            if header is None:
                continue
            _check_quotes(text, delimiter, reader.line_num, path)
            rows = []
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise UsageError(f"Line {reader.line_num} of {path} has more cells than the header: quote them.")
                if any(cell.strip() for cell in row):
                    rows.append((reader.line_num, dict(zip(header, row + [""] * len(header), strict=False))))
            return rows
    except csv.Error as error:
        raise UsageError(f"Cannot read {path} as CSV ({error}): save it again as CSV.") from None
    raise UsageError(f"{path} has no header row: add one that names the columns {' and '.join(columns)}.")
