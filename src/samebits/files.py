"""Write files whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from samebits.errors import UsageError


def check_writable(path: Path) -> None:
    """Refuse a bad destination before the work that would fill it."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"Cannot write {path}: name a file in a folder that you may write to.")


@contextmanager
def drafting(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path`, and its permissions, only if the block ends well."""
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
                _copy_permissions(target, file.fileno())
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path} ({error.strerror}): choose another path.") from None


def _copy_permissions(old: Path, descriptor: int) -> None:
    if not old.exists():
        return
    status = old.stat()
    # Only root may give a file away, and some file systems keep no owner or mode.
    for owner in (-1, status.st_uid):
        with suppress(OSError):
            os.fchown(descriptor, owner, status.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def write_atomically(path: Path, content: bytes) -> None:
    with drafting(path) as file:
        file.write(content)
