"""Keep a run's outputs off the files that it reads. Importing this does not import PyTorch."""

import mmap
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from samebits.errors import UsageError
from samebits.files import check_writable, write_atomically

_PATH_OPTION = re.compile(r"\b(?:file|call|path)\s*=\s*(.+?)\s*(?=,\s*\w+\s*=|,?\s*$)", re.IGNORECASE)
_SIDECAR = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])(?=(.{1,127}))", re.DOTALL)
"""An ONNX tensor's `location` entry as protobuf stores it: the length of the file's name, and then the name."""
_MODEL_PARTS = (".py", ".safetensors", ".onnx")
"""A child process or a native library may read these unseen, so only an output of the same kind replaces one."""
_OWN_SUFFIXES = (".html", ".xml", ".sarif", ".run")
_OWN_STARTS = (b'{"schema":', b'{\n "$schema":')
_read_here: set[Path] = set()
_watched: list[Path] = []


def files_read(models: Iterable[object] = (), inputs: object = None, on: Iterable[str] = ()) -> list[Path]:
    """The files and folders that MODEL strings, INPUTS and backend strings name."""
    specs = [os.fspath(model) for model in models if isinstance(model, str | os.PathLike)]
    specs += [value for backend in on for value in _PATH_OPTION.findall(backend)]
    names = [os.fspath(inputs)] if isinstance(inputs, str | os.PathLike) else []
    for spec in (spec.removeprefix("hf:") for spec in specs):
        module = spec.rpartition(":")[0]
        names += [spec, spec.removesuffix("@merged"), module, module and f"{module.replace('.', '/')}.py"]
    # These accept any text, where Path raises on a name that is too long or an unknown user's home.
    expanded = {os.path.expanduser(name) for name in names}  # noqa: PTH111
    return [Path(name) for name in sorted(expanded) if os.path.exists(name)]  # noqa: PTH110


def check_apart(files: list[Path]) -> None:
    """Each must be writable, and no two may be one file."""
    for place, file in enumerate(files):
        check_writable(file)
        if any(_collide(file, other) for other in files[:place]):
            raise _taken(file)


def check_unread(files: Iterable[Path], reads: Collection[Path], may_be_code: Path | None = None) -> None:
    """None may be something that is read, under any name. `may_be_code` is the one that will hold a Python program."""
    for file in filter(Path.is_file, files):
        if any(_is_same(file, read) for read in chain(imported_files(), *(_parts(source, file) for source in reads))):
            raise _taken(file)
        suffix = file.resolve().suffix.lower()
        if suffix in _MODEL_PARTS and not (file == may_be_code and suffix == ".py"):
            raise UsageError(f"{file} may be part of a model, and would be replaced: name a file of its own.")


def remember_read(paths: Iterable[Path]) -> None:
    """A result does not say which files it came from, so `write_report` goes by those that this process named."""
    _read_here.update(path.resolve() for path in paths)


def write_report(file: Path | str, content: bytes) -> None:
    check_unread([Path(file)], _read_here)
    write_atomically(Path(file), content)


@contextmanager
def refusing_reads(files: Iterable[Path]) -> Iterator[None]:
    """Stop code that opens one of these outputs to read it, as a model's own code may open its weights."""
    _watched[:] = [file.absolute() for file in files if file.is_file() and not _is_own_output(file)]
    if _watched:
        _install_watch()
    try:
        yield
    finally:
        _watched.clear()


@cache
def _install_watch() -> None:
    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _watched or isinstance(arguments[0], int) or arguments[2] & os.O_WRONLY:
            return
        # This module looks at the start of an output, to tell an earlier report from a model's file.
        if sys._getframe(1).f_globals is not globals():
            for file in _watched:
                if _is_same(file, Path(os.fsdecode(arguments[0]))):
                    raise _taken(file)

    sys.addaudithook(watch)


def _taken(file: Path) -> UsageError:
    return UsageError(f"{file} is also another input or output of this command: name a file of its own.")


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError, ValueError):
        return first.samefile(second)
    return False


def _collide(first: Path, second: Path) -> bool:
    one, other = first.resolve(), second.resolve()
    return one.is_relative_to(other) or other.is_relative_to(one) or _is_same(one, other)


def imported_files() -> list[Path]:
    """The source of every module in this process, which Python does not open if it has the bytecode."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [Path(file) for file in files if isinstance(file, str)]


def _parts(source: Path, output: Path) -> Iterator[Path]:
    """The files that reading `source` may open. An earlier report in a folder is not among them."""
    yield source
    if source.suffix.lower() == ".onnx" and source.is_file() and source.stat().st_size:
        with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            names = [os.fsdecode(rest[: length[0]]) for length, rest in _SIDECAR.findall(content)]
        yield from (source.parent / name for name in set(names))
    elif source.suffix.lower() == ".xml":
        yield source.with_suffix(".bin")
    elif source.is_dir() and not _is_own_output(output):
        yield from _files_under(source, set())


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in folder.iterdir() if os.access(folder, os.R_OK) else ():
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:
            yield from _files_under(entry, seen)


def _is_own_output(file: Path) -> bool:
    if file.resolve().suffix.lower() in _OWN_SUFFIXES or not os.access(file, os.R_OK):
        return True
    with open(file, "rb") as stream:  # noqa: PTH123
        return stream.read(16).startswith(_OWN_STARTS)
