"""Finished pieces of an unfinished run, on disk. They are removed when it ends, so that none can grow stale."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from samebits.archive import Reader, Writer
from samebits.errors import UsageError
from samebits.files import check_writable, drafting

FORMAT = 1
T = TypeVar("T")


class Pieces:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.piece"

    def __contains__(self, name: str) -> bool:
        return self._file(name).exists()

    def __len__(self) -> int:
        return len(list(self._folder.glob("*.piece")))

    def load(self, name: str, read: Callable[[Reader], T]) -> T | None:
        """None for a piece that is missing or damaged, which is then made again."""
        with contextlib.suppress(UsageError):
            return read(Reader(self._file(name), "piece"))
        return None

    def save(self, name: str, write: Callable[[Writer], object]) -> None:
        with drafting(self._file(name)) as file, Writer(file) as writer:
            writer.finish(write(writer))

    def clear(self) -> None:
        for file in (*self._folder.glob("*.piece"), *self._folder.glob(".*.tmp")):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        check_writable(folder / "piece")
        self._folder = folder
        self._parts: list[Pieces] = []

    def part(self, what: str, *circumstances: object) -> Pieces:
        """The pieces that were made under exactly these circumstances."""
        key = hashlib.sha256(ascii((FORMAT, what, *circumstances)).encode()).hexdigest()[:24]
        self._parts.append(pieces := Pieces(self._folder / key))
        if found := len(pieces):
            logging.getLogger("samebits").info("Resuming %s from %d finished pieces.", ascii(what)[1:-1], found)
        return pieces

    def clear(self) -> None:
        for pieces in self._parts:
            pieces.clear()
