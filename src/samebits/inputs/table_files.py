"""Open a file as a table, and tell whether it holds prompts or a model's tensors."""

import os
from collections.abc import Iterator
from pathlib import Path

from samebits.errors import UsageError
from samebits.inputs.columns import LABEL_NAMES, announce, chosen_names, find_columns, plain_name
from samebits.inputs.csv_files import open_csv
from samebits.inputs.csv_layout import find_layout
from samebits.inputs.json_files import open_json
from samebits.inputs.numerals import is_numeral
from samebits.inputs.parquet import open_parquet
from samebits.inputs.prompt_fields import PROMPT_KEYS, is_metadata, text_candidates
from samebits.inputs.protection import remember_read
from samebits.inputs.sample import reading
from samebits.inputs.tables import Row, Table
from samebits.inputs.text_files import read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")


def open_table(inputs: str | os.PathLike[str]) -> Table:
    file, chosen = Path(inputs), chosen_names(inputs)
    suffix, names = file.suffix.lower(), {*PROMPT_KEYS, *map(plain_name, chosen)}
    if not file.is_file():
        raise UsageError(f"The inputs {file} do not exist: check the path.")
    remember_read([file])
    with reading(file):
        if suffix == ".parquet":
            return open_parquet(file)
        if suffix in (".csv", ".tsv"):
            return open_csv(file, names)
        if suffix == ".txt":
            return open_csv(file, names, "\t") if chosen or _is_tab_separated(file, names) else _lines(file)
        return open_json(file)


def holds_prompts(table: Table, chosen: tuple[str, ...], has_tokenizer: bool) -> bool:
    """By the columns. Text beside pictures or lists of numbers, such as token ids, is their caption."""
    texts = table.columns_of("text")
    if chosen:
        kinds = {table.kinds[name] for name in find_columns(chosen, table.kinds, table.file)}
        return kinds <= ({"text", "number"} if has_tokenizer else {"text"})
    others = [name for name in table.kinds if plain_name(name) not in (*LABEL_NAMES, "choices", "answer")]
    others = [name for name in others if name not in table.index and not is_metadata(name)]
    if has_tokenizer and table.columns_of("text", "number") and not _holds_tokens(table):
        return True
    if any(table.kinds[name] in ("picture", "array") for name in others):
        return False
    if any(plain_name(name) in PROMPT_KEYS for name in texts) or "prompt" in map(plain_name, table.kinds):
        return True
    has_numbers = any(table.kinds[name] == "number" for name in others)
    return not table.count or (not has_numbers and any(name in texts for name in text_candidates([*table.kinds])))


def _holds_tokens(table: Table) -> bool:
    return "input_ids" in table.kinds or (bool(table.columns_of("array")) and not table.columns_of("text"))


def _is_tab_separated(file: Path, names: set[str]) -> bool:
    """Excel gives `.txt` to its tab-separated files."""
    text = read_text(file)
    layout, last = find_layout(text, names, "\t"), text.strip().rpartition("\n")[2].split("\t")
    if layout.separator == "\t":
        return layout.is_known or all(is_numeral(cell.strip()) for cell in last)
    if is_header := plain_name(first := text.strip().partition("\n")[0]) in names:
        announce(f"The first line of {file}, {first!r}, is read as the name of its column.")
    return is_header


def _lines(file: Path) -> Table:
    # Not splitlines(), which also breaks at separators that a prompt may hold.
    numbered = enumerate(read_text(file).split("\n"), 1)
    # Spaces at the end of a line cannot be seen, and would change the tokens.
    lines = [(f"line {number}", {"prompt": line.strip()}) for number, line in numbered if line.strip()]

    def rows(wanted: list[str]) -> Iterator[Row]:
        return iter(lines)

    return Table(file, {"prompt": "text"}, len(lines), rows, rows)
