"""Arrays in .npy, .npz and .safetensors files, read a few rows at a time."""

import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from samebits.errors import UsageError
from samebits.inputs.columns import announce, find_columns, listed
from samebits.inputs.sample import InputSpec, Sample, Source

MAX_SAMPLE_ELEMENTS = 2**28


@dataclass(frozen=True)
class Column:
    shape: tuple[int, ...]
    rows: Callable[[], Iterator[Tensor]]


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    old = np.lib.format.read_magic(stream) == (1, 0)
    shape, by_columns, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        stream
    )
    if dtype.kind not in "biufc":
        raise ValueError(f"it holds {dtype} values, and only numbers are read, never pickles")
    return shape, by_columns, dtype


def _npy_column(open_stream: Callable[[], IO[bytes]]) -> Column:
    with open_stream() as stream:
        shape, by_columns, dtype = _header(stream)

    if by_columns and math.prod(shape) > MAX_SAMPLE_ELEMENTS:
        raise ValueError(f"it is in Fortran order, which is read whole, and has over {MAX_SAMPLE_ELEMENTS:,} elements")

    def rows() -> Iterator[Tensor]:
        # Reading in sequence keeps memory flat, also inside a compressed archive, which cannot be mapped.
        with open_stream() as stream:
            if by_columns:
                yield from _tensor(np.lib.format.read_array(stream))
                return
            _header(stream)
            for _ in range(shape[0]):
                content = stream.read(math.prod(shape[1:]) * dtype.itemsize)
                yield _tensor(np.frombuffer(content, dtype).reshape(shape[1:]))

    return Column(shape, rows)


def _npy(file: Path) -> dict[str, Column]:
    return {"0": _npy_column(lambda: file.open("rb"))}


def _npz(file: Path) -> dict[str, Column]:
    archive = zipfile.ZipFile(file)
    members = {name.removesuffix(".npy").removeprefix("arr_"): name for name in archive.namelist()}
    return {key: _npy_column(partial(archive.open, name)) for key, name in members.items()}


def _safetensors(file: Path) -> dict[str, Column]:
    archive = safe_open(file, "pt")

    def column(key: str) -> Column:
        stored = archive.get_slice(key)
        shape = tuple(stored.get_shape())
        return Column(shape, lambda: (stored[row].clone() for row in range(shape[0])))

    return {key: column(key) for key in archive.keys()}  # noqa: SIM118


READERS = {".npy": _npy, ".npz": _npz, ".safetensors": _safetensors}


def open_arrays(file: Path, needs: InputSpec, chosen: tuple[str, ...] = ()) -> Source:
    """One array is the model's argument, and several are keywords. One more may hold the labels."""
    stored = READERS[file.suffix.lower()](file)
    taken = find_columns([name.removeprefix("arr_") for name in chosen], stored, file)
    label_key = needs.label_among(key for key in stored if key not in taken) if len(stored) > 1 else None
    columns = {key: column for key, column in stored.items() if not chosen or key in (*taken, label_key)}
    if unused := [key for key in stored if key not in columns]:
        announce(f"Not given to the model from {file}: {listed(unused)}.")
    if label_key and label_key.lower() not in ("label", "labels"):
        announce(f"The array {label_key} of {file} is read as the labels.")
    lengths = {column.shape[:1] for column in columns.values()}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = ", ".join(f"{key} {column.shape}" for key, column in columns.items()) or "no arrays"
        raise UsageError(f"{file} holds {shapes}: put the same number of samples, one or more, on every first axis.")
    if any(math.prod(column.shape[1:]) > MAX_SAMPLE_ELEMENTS for column in columns.values()):
        raise UsageError(f"A sample in {file} has more than {MAX_SAMPLE_ELEMENTS:,} elements: use smaller ones.")

    def read() -> Iterator[Sample]:
        for index, row in enumerate(zip(*(column.rows() for column in columns.values()), strict=True)):
            values = dict(zip(columns, row, strict=True))
            label = values.pop(label_key).squeeze() if label_key else None
            by_name = len(values) > 1 or not values.keys().isdisjoint(needs.parameters[1:])
            yield Sample(f"row {index}", values if by_name else {"0": values.popitem()[1]}, label)

    return Source(lengths.pop()[0], read)
