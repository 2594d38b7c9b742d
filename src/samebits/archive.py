"""Tensors and a JSON manifest in one file: an uncompressed zip, whose checksums show any damage.

A file is untrusted. Nothing in it is run or unpickled, and no part is read that is larger than the file itself.
"""

import dataclasses
import json
import math
import types
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from samebits.errors import UsageError, brief
from samebits.floats import dtype_name
from samebits.results import plain
from samebits.trees import Leaves

MANIFEST = "samebits.json"
MAX_MANIFEST_BYTES = 2**29
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    )
}
T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """A tensor: the member that holds its little-endian bytes."""

    member: str
    dtype: str
    shape: list[int]
    order: list[int]
    """Its axes from the outermost in memory to the innermost, since the layout selects kernels."""


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file, "w")

    def put(self, tensor: Tensor) -> Stored:
        values = tensor.detach().to_dense().cpu().resolve_conj()
        if dtype_name(values.dtype) not in _DTYPES:
            raise UsageError(f"A tensor of {dtype_name(values.dtype)} cannot be saved: convert it in the model.")
        order = sorted(range(values.ndim), key=values.stride().__getitem__, reverse=True)
        flat = values.permute(order).clone(memory_format=torch.contiguous_format).view(-1)
        member = f"tensors/{len(self._zip.filelist)}"
        self._zip.writestr(zipfile.ZipInfo(member), flat.view(torch.uint8).numpy().data if len(flat) else b"")
        return Stored(member, dtype_name(values.dtype), list(values.shape), order)

    def put_all(self, tensors: Leaves) -> dict[str, Stored]:
        return {path: self.put(each) for path, each in tensors.items()}

    def finish(self, manifest: object) -> None:
        self._zip.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(plain(manifest), allow_nan=False))
        self._zip.close()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()


class Reader:
    def __init__(self, path: Path, what: str) -> None:
        """`what` completes "it is not a whole ..." in messages."""
        self.path, self._what = path, what
        with self.reading():
            self._size, self._zip = path.stat().st_size, zipfile.ZipFile(path)
            self.content = json.loads(self._read(MANIFEST, MAX_MANIFEST_BYTES))

    @contextmanager
    def reading(self, *expected: type[Exception]) -> Iterator[None]:
        """Whatever else goes wrong in this block is the file's doing."""
        try:
            yield
        except Exception as error:
            if isinstance(error, (UsageError, *expected)):
                raise
            raise UsageError(
                f"{self.path} is not a whole {self._what}; it is cut short, damaged or something else ({brief(error)})."
            ) from None

    def _read(self, member: str, most: int) -> bytes:
        entry = self._zip.getinfo(member)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{member} has been compressed")
        if max(entry.file_size, entry.compress_size) > min(most, self._size):
            raise ValueError(f"{member} is too large")
        return self._zip.read(entry)

    def get(self, stored: Stored) -> Tensor:
        with self.reading():
            dtype, shape = _DTYPES[stored.dtype], [stored.shape[axis] for axis in stored.order]
            size = math.prod(shape) * dtype.itemsize
            content = self._read(stored.member, size)
            if len(content) != size or sorted(stored.order) != list(range(len(stored.shape))):
                raise ValueError(f"{stored.member} does not fit its shape")
            if math.prod(max(1, each) for each in shape) > self._size + 2**20:
                raise ValueError(f"{stored.member} is empty, with axes that are too long")
            flat = torch.frombuffer(bytearray(content), dtype=dtype) if size else torch.empty(0, dtype=dtype)
            flat = flat.view(torch.uint8) != 0 if dtype == torch.bool else flat
            return flat.view(shape).permute([stored.order.index(axis) for axis in range(len(shape))])

    def get_all(self, stored: dict[str, Stored]) -> Leaves:
        return {path: self.get(each) for path, each in stored.items()}

    def parse(self, kind: type[T], content: Any) -> T:
        """The inverse of `plain`, for a dataclass. Keys that it does not know are a later release's, and pass."""
        with self.reading():
            parsed: T = _typed(kind, content)
        return parsed


_hints = cache(get_type_hints)


def _typed(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any or (origin is Literal and value in parts):
        return value
    if origin in (types.UnionType, Union):
        return None if value is None else _typed(parts[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: _typed(each, value[name]) for name, each in _hints(kind).items() if name in value})
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_typed(parts[0], each) for each in value)
    if origin is dict and isinstance(value, dict):
        return {
            _typed(parts[0], int(key) if parts[0] is int else key): _typed(parts[1], entry)
            for key, entry in value.items()
        }
    if kind is float and (type(value) in (int, float) or value in ("inf", "-inf", "nan")):
        return float(value)
    if type(value) is kind and (kind is not int or 0 <= value < 2**53):
        return value
    raise ValueError(f"{value!r:.40} is no {getattr(kind, '__name__', kind)}")
