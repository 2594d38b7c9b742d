"""The start of every command. This module does not import PyTorch, so that the wait for it can show a bar."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from samebits import progress
from samebits.cli.destinations import Destinations
from samebits.errors import UsageError
from samebits.inputs.protection import refusing_reads

if TYPE_CHECKING:
    from samebits.cli.output import CommandOutput


@contextlib.contextmanager
def running(writes: Destinations, reads: Iterable[Path] = (), fail_on: str | None = None) -> Iterator["CommandOutput"]:
    """Refuse a bad path before any work is lost to it, and keep what models print out of the results."""
    writes.check(reads)
    with progress.task("Loading PyTorch"):
        from samebits.cli.output import CommandOutput
    output = CommandOutput(writes, fail_on)
    try:
        with contextlib.redirect_stdout(sys.stderr), refusing_reads(writes.files):
            yield output
    except SystemExit as ended:
        # Its code would pass for a verdict.
        raise UsageError(f"The model's code called sys.exit({ended.code!r}): take that call out.") from ended
