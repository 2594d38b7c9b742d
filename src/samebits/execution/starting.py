"""Start a check: load the model, and start its backends here or on a cluster."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from samebits.backends.backend import BackendLike, parse_backends
from samebits.checkpoint import Checkpoint
from samebits.cluster import connect
from samebits.defaults import TIMEOUT
from samebits.errors import UsageError
from samebits.execution.remote import ClusterTestbed
from samebits.execution.testbed import Testbed, started
from samebits.models.loading import ModelLike


@contextmanager
def open_testbed(
    model: ModelLike,
    on: BackendLike | Iterable[BackendLike],
    *,
    at_least: int = 2,
    seed: int = 0,
    isolate: bool = False,
    timeout: float = TIMEOUT,
    ray: str | None = None,
    resume: Path | str | None = None,
) -> Iterator[Testbed]:
    """The caller's random state is untouched when the block ends."""
    backends = parse_backends(on, at_least)
    checkpoint = None if resume is None else Checkpoint(Path(resume))
    with ExitStack() as stack:
        if ray is not None:
            cluster = stack.enter_context(connect(ray, torch.get_num_threads()))
            testbed: Testbed = ClusterTestbed(backends, timeout, cluster)
        elif placed := next((backend.label for backend in backends if "resource" in backend.options), None):
            raise UsageError(f"{placed} asks for a resource of a Ray cluster: add --ray, or drop resource=.")
        else:
            testbed = Testbed(backends, timeout)
        testbed.checkpoint = checkpoint
        yield stack.enter_context(started(testbed, model, seed, isolate))
