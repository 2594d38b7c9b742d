"""Write files whole or not at all."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from samebits.errors import UsageError


def check_writable(path: Path) -> None:
    """Refuse a bad destination before the work that would fill it."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"Cannot write {path}: name a file in a folder that you may write to.")


def check_destinations(files: Iterable[Path | None], reads: Iterable[Path]) -> None:
    """Each must be writable, and must replace neither another nor anything that is read."""
    wanted = [file for file in files if file]
    taken = [file.resolve() for file in (*wanted, *reads)]
    for file in wanted:
        check_writable(file)
        if taken.count(file.resolve()) > 1:
            raise UsageError(f"{file} is also another input or output of this command: name a file of its own.")


@contextmanager
def drafting(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block ends well."""
    try:
        if path.exists() and not path.is_file():
            # Renaming over a device or a pipe would replace it.
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path} ({error.strerror}): choose another path.") from None


def write_atomically(path: Path, content: bytes) -> None:
    with drafting(path) as file:
        file.write(content)
