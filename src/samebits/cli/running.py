"""The start of every command. This module does not import PyTorch, so that the wait for it can show a bar."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from samebits import progress
from samebits.errors import UsageError
from samebits.files import check_destinations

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

    def check(self, reads: Iterable[Path]) -> None:
        check_destinations(astuple(replace(self, chimeras=self.chimeras and self.chimeras / "chimera.png")), reads)


@contextlib.contextmanager
def running(writes: Destinations, reads: Iterable[Path] = (), fail_on: str | None = None) -> Iterator["Output"]:
    """Refuse a bad path before any work is lost to it, and keep what models print out of the results."""
    writes.check(reads)
    with progress.task("Loading PyTorch"):
        from samebits.cli.output import Output
    output = Output(writes, fail_on)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield output
    except SystemExit as ended:
        # Its code would pass for a verdict.
        raise UsageError(f"The model's code called sys.exit({ended.code!r}): take that call out.") from ended
