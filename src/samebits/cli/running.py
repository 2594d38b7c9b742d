"""The start of every command. This module does not import PyTorch, so that the wait for it can show a bar."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from samebits import progress
from samebits.errors import UsageError
from samebits.inputs.protection import check_apart, check_unread, refusing_reads
from samebits.settings import settings_file

if TYPE_CHECKING:
    from samebits.cli.output import Output


@dataclass(frozen=True)
class Destinations:
    json: Path | None = None
    html: Path | None = None
    junit: Path | None = None
    sarif: Path | None = None
    script: Path | None = None
    recording: Path | None = None
    chimeras: Path | None = None
    """A folder."""
    study: Path | None = None
    """A folder."""

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.json, self.html, self.junit, self.sarif, self.script, self.recording) if file]

    def check(self, reads: Iterable[Path]) -> None:
        inside = [self.chimeras and self.chimeras / "chimera.png", self.study and self.study / "study.json"]
        check_apart([*self.files, *filter(None, inside)])
        check_unread(self.files, [*reads, *filter(None, [settings_file(Path.cwd())])], self.script)


@contextlib.contextmanager
def running(writes: Destinations, reads: Iterable[Path] = (), fail_on: str | None = None) -> Iterator["Output"]:
    """Refuse a bad path before any work is lost to it, and keep what models print out of the results."""
    writes.check(reads)
    with progress.task("Loading PyTorch"):
        from samebits.cli.output import Output
    output = Output(writes, fail_on)
    try:
        with contextlib.redirect_stdout(sys.stderr), refusing_reads(writes.files):
            yield output
    except SystemExit as ended:
        # Its code would pass for a verdict.
        raise UsageError(f"The model's code called sys.exit({ended.code!r}): take that call out.") from ended
