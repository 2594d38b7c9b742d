"""How long a job takes, and how much of a time budget is left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ENOUGH_RUNS = 5
_ENOUGH_SECONDS = 0.05
_MOST_SECONDS = 1.0


def best_seconds(job: Callable[[], object]) -> float:
    """The fastest of several runs, or the only one of a slow job. Whatever compiles must have run before."""
    fastest, spent, runs = float("inf"), 0.0, 0
    while spent < _MOST_SECONDS and (runs < _ENOUGH_RUNS or spent < _ENOUGH_SECONDS):
        start = time.perf_counter()
        job()
        took = time.perf_counter() - start
        fastest, spent, runs = min(fastest, took), spent + took, runs + 1
    return fastest


class Budget:
    """Seconds that several steps share."""

    def __init__(self, seconds: float) -> None:
        self.left = seconds

    @contextmanager
    def share(self, fraction: float) -> Iterator[float]:
        """Yield that part of what is left. A step that overruns it, by compiling say, takes nothing from the next."""
        allowed, start = self.left * fraction, time.monotonic()
        try:
            yield allowed
        finally:
            self.left -= min(allowed, time.monotonic() - start)
