"""Read a text file that a user wrote or exported."""

import json
import re
from pathlib import Path

from samebits.errors import UsageError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Excel and PowerShell write."""
    if not path.is_file():
        raise UsageError(f"The inputs {path} do not exist: check the path.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UsageError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB: split it.")
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        text = path.read_text(encoding=encoding)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text: save it again as UTF-8.")
    return _unfenced(text)


def _unfenced(text: str) -> str:
    """Without the Markdown fence around a file that was pasted from a page or a chat. Lines keep their numbers."""
    first, _, rest = text.strip().partition("\n")
    inside, _, last = rest.rpartition("\n")
    if re.fullmatch(r"(```+|~~~+) ?\w*\s*", first) and re.fullmatch(r"\s*(```+|~~~+)", last):
        return text[: text.index(first)] + "\n" + inside
    return text
