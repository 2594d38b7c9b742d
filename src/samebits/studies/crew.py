"""Make a study's pieces on Ray workers, which share its folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samebits.cluster import Build, WorkerPool, connect
from samebits.errors import UsageError


def on_ray(
    address: str, folder: Path, build: Build, make: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]
) -> Iterator[object]:
    """Run `make(state, *job)` for each job, where each worker has its state from `build`. Yields as they finish."""
    with (
        connect(address, torch.get_num_threads()) as cluster,
        closing(WorkerPool(cluster, partial(_checked, folder, build), cluster.slots)) as pool,
    ):
        yield from pool.map(make, jobs)


def _checked(folder: Path, build: Build, stack: ExitStack) -> Any:
    if not (folder / "study.json").exists():
        raise UsageError(f"A Ray worker cannot see {folder}: keep the study on a file system that all nodes share.")
    return build(stack)
