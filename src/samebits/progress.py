"""Progress on standard error: bars on a terminal, and log lines (logger `samebits`) elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from samebits.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG = logging.getLogger("samebits")
_SECONDS_BETWEEN_LINES = 15


@cache
def _bars() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a piece of work while the block runs. Call the yielded function with each amount done."""
    description = printable(description)
    if not sys.stderr.isatty():
        yield _logged(description, total)
        return
    bars = _bars()
    bars.start()
    handle = bars.add_task(description, total=total)
    try:
        yield lambda amount: bars.advance(handle, amount)
    finally:
        bars.remove_task(handle)
        if not bars.tasks:
            bars.stop()


def _logged(description: str, total: int | None) -> Callable[[int], None]:
    _LOG.info("%s...", description)
    done, last = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last
        done += amount
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            _LOG.info("%s: %d%s", description, done, f" of {total}" if total else "")

    return advance
