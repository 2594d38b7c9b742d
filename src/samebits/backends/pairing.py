"""For the checks that take exactly two backends."""

from collections.abc import Iterable

from samebits.backends.backend import Backend, BackendLike, parse_backends
from samebits.errors import UsageError


def two_backends(on: BackendLike | Iterable[BackendLike], check: str) -> list[Backend]:
    backends = parse_backends(on, at_least=0)
    if len(backends) != 2:
        raise UsageError(f"{check} takes two backends: name the one you validated, then the one you serve.")
    return backends
