"""A Parquet file as a table, read a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import UsageError, optional_module
from samebits.inputs.tables import Kind, Row, Table


def open_parquet(file: Path) -> Table:
    stored = optional_module("pyarrow.parquet", "parquet").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    schema = stored.schema_arrow
    described = {column.name: _describe(column.type) for column in schema}
    if len(described) < len(schema.names):
        raise UsageError(f"{file} has two columns named {max(schema.names, key=schema.names.count)!r}: rename one.")

    def rows(wanted: list[str]) -> Iterator[Row]:
        cells = (row for batch in stored.iter_batches(64, columns=wanted) for row in batch.to_pylist())
        return ((f"row {index}", row) for index, row in enumerate(cells))

    def values(wanted: list[str]) -> Iterator[Row]:
        dtypes = {key: dtype for key in wanted if (dtype := described[key][1])}
        for name, row in rows(wanted):
            yield name, row | {key: _array(row[key], dtype) for key, dtype in dtypes.items()}

    index = [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]
    kinds = {name: kind for name, (kind, _) in described.items()}
    return Table(file, kinds, stored.metadata.num_rows, rows, values, tuple(index))


def _describe(arrow_type: Any) -> tuple[Kind, Any]:
    """A column's kind, and NumPy's type for its numbers."""
    pyarrow = optional_module("pyarrow", "parquet")
    types, is_list = pyarrow.types, False
    while hasattr(arrow_type, "value_type"):
        is_list |= not types.is_dictionary(arrow_type)
        arrow_type = arrow_type.value_type
    binary = (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary)
    is_hub_image = types.is_struct(arrow_type) and arrow_type.get_field_index("bytes") >= 0
    if is_hub_image or any(matches(arrow_type) for matches in binary):
        return "picture", None
    if types.is_decimal(arrow_type):
        return "array" if is_list else "number", np.float64
    if types.is_integer(arrow_type) or types.is_floating(arrow_type) or types.is_boolean(arrow_type):
        return "array" if is_list else "number", pyarrow.array([], arrow_type).to_numpy(False).dtype
    return "text", None


def _array(cell: Any, dtype: Any) -> np.ndarray | None:
    """None if a value is missing, which NumPy would turn into NaN or False."""
    is_whole = cell is not None and (not isinstance(cell, list) or np.array(cell).dtype != object)
    return np.array(cell, dtype) if is_whole else None
