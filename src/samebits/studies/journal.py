"""Finished pieces of a long study, on disk, so that it resumes and several processes can share it."""

import fcntl
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from samebits.errors import UsageError
from samebits.files import check_writable, write_atomically

FORMAT_VERSION = 1


@contextmanager
def locked(file: Path, wait: bool) -> Iterator[bool]:
    """Whether this process holds the right to make `file`. The lock dies with the process."""
    lock = file.parent / ".locks" / file.name
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            yield False
        else:
            yield True


class Journal:
    """One safetensors file for each piece, with its figures as JSON in the header."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder, self._settings = folder, folder / "study.json"
        check_writable(self._settings)
        for key, value in {"format": FORMAT_VERSION, **settings}.items():
            self.require(key, value)

    def require(self, key: str, value: Any) -> None:
        """Record a setting, or refuse to mix figures that were measured under another."""
        with locked(self._settings, wait=True):
            try:
                stored = dict(json.loads(self._settings.read_bytes())) if self._settings.exists() else {}
            except (ValueError, TypeError):
                raise UsageError(f"{self._settings} is damaged: name another folder for the study.") from None
            if key not in stored:
                write_atomically(self._settings, json.dumps(stored | {key: value}, indent=1).encode())
            elif stored[key] != value:
                raise UsageError(f"{self.folder} holds a study with another {key}: restore it, or name another folder.")

    def file(self, experiment: str, start: int) -> Path:
        return self.folder / re.sub(r"[^\w.]+", "-", experiment) / f"{start:06}.safetensors"

    def write(
        self,
        experiment: str,
        start: int,
        figures: dict[str, Any],
        tensors: dict[str, Tensor],
        marks: dict[str, str] | None = None,
    ) -> None:
        write_atomically(self.file(experiment, start), save(tensors, {"figures": json.dumps(figures), **(marks or {})}))

    def piece(self, file: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(safe_open(file, "pt").metadata()["figures"]))
        except (SafetensorError, ValueError, KeyError, TypeError):
            raise UsageError(f"{file} is damaged: delete it, and the study makes that piece again.") from None

    def figures(self, experiment: str) -> list[dict[str, Any]]:
        return [self.piece(file) for file in sorted(self.file(experiment, 0).parent.glob("*.safetensors"))]

    def tensors(self, experiment: str, start: int) -> dict[str, Tensor]:
        return load_file(self.file(experiment, start))
