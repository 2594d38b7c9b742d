"""The rows of a table as samples: a picture, lists of numbers, or one row of features."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import UsageError
from samebits.inputs.columns import announce, find_columns, is_identifier, is_row_number, listed
from samebits.inputs.pictures import read_picture
from samebits.inputs.prompt_fields import is_metadata
from samebits.inputs.sample import InputSpec, Sample, Source
from samebits.inputs.tables import Table


def table_samples(table: Table, needs: InputSpec, chosen: tuple[str, ...]) -> Source:
    if not table.count:
        raise UsageError(f"{table.file} has no rows: write at least one.")
    taken = find_columns(chosen, table.kinds, table.file)
    label = needs.label_among([name for name in table.columns_of("number", "array") if name not in taken])
    if not chosen:
        taken = _default_columns(table, needs, label)
    label = None if label in taken else label
    _check(table, taken, needs)
    if unused := [name for name in table.kinds if name not in (*taken, label)]:
        announce(f"Not given to the model from {table.file}: {listed(unused)}.")
    if label and label.lower() not in ("label", "labels"):
        announce(f"The column {label} of {table.file} is read as the labels.")
    keywords = _keywords(table, taken, needs)
    first = [name for name in taken if name not in keywords]

    def sample(name: str, row: dict[str, Any]) -> Sample:
        if empty := next((key for key in taken if row[key] is None), None):
            raise UsageError(f"{name} of {table.file} has no value for {empty}: fill or drop that row.")
        values = {key: _tensor(row[key]) for key in keywords}
        answer = _label(row[label]) if label else None
        if first and table.kinds[first[0]] == "picture":
            picture = read_picture(io.BytesIO(_encoded(row[first[0]], f"{name} of {table.file}")), name, None, needs)
            return replace(picture, values=picture.values | values, label=answer)
        if len(first) > 1 or (first and table.kinds[first[0]] == "number" and needs.features == 1):
            values["0"] = torch.from_numpy(np.array([row[key] for key in first], np.float64))
        elif first:
            values["0"] = _tensor(row[first[0]])
        return Sample(name, values, answer)

    def read() -> Iterator[Sample]:
        return (sample(*row) for row in table.values([*taken, *([label] if label else [])]))

    return Source(table.count, read)


def _default_columns(table: Table, needs: InputSpec, label: str | None) -> list[str]:
    """The columns that go to the model when the user has chosen none."""
    usable = [name for name in table.columns_of("picture", "array", "number") if not is_row_number(name)]
    named = [name for name in usable if name in needs.parameters]
    ordinary = [name for name in usable if name in named or (name != label and not is_identifier(name))]
    if pictures := table.columns_of("picture"):
        return [name for name in usable if name in pictures or name in needs.parameters[1:]]
    if _has_arrays(table, ordinary):
        return ordinary
    # The width of the model's input settles whether `id`, `y` or `target` is a feature.
    with_label = [name for name in usable if name in ordinary or name == label]
    with_identifiers = [name for name in usable if name != label]
    texts = [name for name in table.columns_of("text") if not is_metadata(name) and name.lower() != "label"]
    # With a column of text in the table, a missing feature is more likely that one.
    for columns in [ordinary] if texts else [ordinary, with_label, with_identifiers, usable]:
        if len(columns) == needs.features:
            return columns
    if texts and not (named and named == ordinary):
        raise UsageError(
            f"{table.file} has text in {listed(texts)}, and samebits cannot tell what the model takes: name the "
            "prompt, or each feature, with --column (sb.Columns in Python)."
        )
    is_coordinate = label in ("y", "Y") and _has_fractions(table, label)
    return with_label if is_coordinate or not ordinary else ordinary


def _has_fractions(table: Table, column: str) -> bool:
    return any(row[column] is not None and row[column] % 1 for _, row in table.values([column]))


def _check(table: Table, taken: list[str], needs: InputSpec) -> None:
    pictures = [name for name in taken if table.kinds[name] == "picture"]
    if pictures and needs.sound:
        raise UsageError(
            f"Sound is not read from Parquet: save the column {pictures[0]} of {table.file} as a folder of files."
        )
    if len(pictures) > 1 or not taken or any(table.kinds[name] == "text" for name in taken):
        raise UsageError(
            f"Cannot make a model's input of {listed(taken or table.kinds)} in {table.file}: with --column "
            "(sb.Columns in Python), choose one column of images, or columns of numbers, or of text alone."
        )


def _keywords(table: Table, taken: list[str], needs: InputSpec) -> list[str]:
    """The columns that are passed by name. The others make the first argument."""
    kinds = {table.kinds[name] for name in taken}
    if "picture" in kinds:
        return [name for name in taken if table.kinds[name] != "picture"]
    later = [name for name in taken if name in needs.parameters[1:]]
    rest = [name for name in taken if name not in later]
    if len(taken) > 1 and (set(taken) <= set(needs.parameters) or (rest[1:] and _has_arrays(table, rest))):
        return taken
    return later


def _has_arrays(table: Table, columns: list[str]) -> bool:
    return any(table.kinds[name] == "array" for name in columns)


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values))


def _label(values: Any) -> Tensor | None:
    # The Hub marks an unlabelled row with -1.
    if values is None or (values.ndim == 0 and values == -1):
        return None
    label = _tensor(values).squeeze()
    return label if label.is_floating_point() and label.frac().any() else label.long()


def _encoded(cell: Any, place: str) -> bytes:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise UsageError(f"{place} has no image bytes: embed one image in each row, or name their folder.")
    return content
