"""End a stopped command as Ctrl-C does: close its workers and remove its half-written files."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class _Stopped(KeyboardInterrupt):
    """Libraries that wait in native code, such as Ray, let only this kind of exception end the wait."""


@contextmanager
def cleaning_up_when_stopped() -> Iterator[None]:
    """The process still ends by the signal, so that no exit code reads as a verdict. A second one ends it at once."""
    # One that the caller ignores, as nohup does, stays ignored.
    handled = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    received = []

    def restore() -> None:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)

    def stop(number: int, frame: object) -> None:
        received.append(number)
        restore()
        raise _Stopped

    for number in handled:
        signal.signal(number, stop)
    try:
        yield
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
