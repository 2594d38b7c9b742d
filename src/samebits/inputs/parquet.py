"""Parquet in the Hugging Face Hub's layout: a column of encoded pictures, or columns of numbers."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samebits.errors import UsageError, optional_module
from samebits.inputs.arrays import LABEL_NAMES
from samebits.inputs.pictures import read_picture
from samebits.inputs.sample import Needs, Sample, Source


def open_parquet(file: Path, needs: Needs) -> Source:
    types = optional_module("pyarrow", "parquet").types
    table = optional_module("pyarrow.parquet", "parquet").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    pictures, numbers, label = [], {}, None
    for column in table.schema_arrow:
        kind = column.type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if types.is_binary(kind) or (types.is_struct(kind) and kind.get_field_index("bytes") >= 0):
            pictures.append(column.name)
        elif column.name.lower() in (*LABEL_NAMES, "fine_label") and types.is_integer(column.type):
            label = column.name
        elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            numbers[column.name] = kind.to_pandas_dtype()
    if pictures and needs.sound:
        raise UsageError(
            f"Sound is not read from Parquet: save the column {pictures[0]} of {file} as a folder of files."
        )
    if len(pictures) > 1 or not (pictures or numbers) or not table.metadata.num_rows:
        raise UsageError(
            f"{file} has {table.metadata.num_rows} rows of {', '.join(table.schema_arrow.names)}: "
            "give it rows with one column of images, or with columns of numbers."
        )

    def sample(name: str, row: dict[str, Any]) -> Sample:
        # The Hub marks an unlabelled row with -1.
        answer = row[label] if label and row[label] is not None and row[label] >= 0 else None
        if pictures:
            cell = row[pictures[0]]
            content = cell["bytes"] if isinstance(cell, dict) else cell
            if content is None:
                raise UsageError(f"{name} of {file} has no image bytes: embed the images, or name their folder.")
            return read_picture(io.BytesIO(content), name, answer, needs)
        if empty := next((key for key in numbers if row[key] is None), None):
            raise UsageError(f"{name} of {file} has no value for {empty}: fill or drop that row.")
        values = {key: torch.from_numpy(np.array(row[key], dtype)) for key, dtype in numbers.items()}
        if len(values) == 1:
            values = {"0": values.popitem()[1]}
        elif all(value.ndim == 0 for value in values.values()):
            values = {"0": torch.stack([value.double() for value in values.values()])}
        return Sample(name, values, None if answer is None else torch.tensor(answer))

    def read() -> Iterator[Sample]:
        wanted = [*(pictures or numbers), *([label] if label else [])]
        rows = (row for batch in table.iter_batches(64, columns=wanted) for row in batch.to_pylist())
        return (sample(f"row {index}", row) for index, row in enumerate(rows))

    return Source(table.metadata.num_rows, read)
