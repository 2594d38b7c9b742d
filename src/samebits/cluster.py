"""Workers on a Ray cluster. Each builds its state once, and again if it is killed.

This module does not import PyTorch, so that a worker can set its thread count first.
"""

import contextlib
import logging
import os
import pickle
import random
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from samebits.errors import CannotRun, SamebitsError, UsageError, brief, optional_module
from samebits.reaping import Reaper

RESTARTS = 3
_LOOPBACK = ("local", "localhost", "127.0.0.1")
_SLIVER = 0.001
"""Of a resource: enough to choose the node, and little enough to leave the resource to others."""
NO_TPU = {"TPU": 0}
"""Ray asks Google's metadata server about any TPU that it finds."""
Build = Callable[[ExitStack], Any]
T = TypeVar("T")


@contextmanager
def on_loopback() -> Iterator[Any]:
    """Ray, set up so that what starts in this block listens on loopback alone and calls nobody."""
    from unittest import mock

    ray = optional_module("ray", "ray")
    with (
        # Only in this mode does Ray keep 127.0.0.1, where it would look for its route to a public name server.
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Without a dashboard this server only gathers usage statistics, and even with those off it asks the
        # metadata addresses which cloud it is in.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield ray


@contextmanager
def connect(address: str, threads: int) -> Iterator["Cluster"]:
    """`local` starts a private cluster for the block. If the caller has connected to Ray already, that is used."""
    ray = optional_module("ray", "ray")
    if ray.is_initialized():
        yield Cluster(ray, threads)
        return
    if not address.strip() or "://" in address:
        raise UsageError(f"{address!r} is no Ray address: write local, auto or HOST:PORT, on a node of the cluster.")
    with on_loopback() if address.partition(":")[0] in _LOOPBACK else contextlib.nullcontext():
        local = {"include_dashboard": False, "resources": NO_TPU} if address == "local" else {}
        earlier = _descendants()
        state, on_terminate = random.getstate(), signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
        except Exception as error:
            raise UsageError(f"Cannot use Ray at {address} ({brief(error)}): check that it runs.") from None
        finally:
            # Ray draws its ports from the caller's generator.
            random.setstate(state)
            # Ray turns SIGTERM into sys.exit, which would be blamed on the model's code.
            if signal.getsignal(signal.SIGTERM) is not on_terminate:
                signal.signal(signal.SIGTERM, on_terminate)
        # Ray's agents outlive a private cluster whose owner is killed.
        reaper = Reaper(_descendants() - earlier if local else ())
        try:
            yield Cluster(ray, threads, sys.path if address == "local" else ())
        finally:
            ray.shutdown()
            reaper.cancel()


def _descendants() -> set[int]:
    """The processes below this one, but for Ray's workers, which come and go."""
    import psutil

    found = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if not re.search(r"ray::IDLE|(default|setup)_worker\.py", " ".join(child.cmdline()[:2])):
                found.add(child.pid)
    return found


class _Host:
    def __init__(self, build: bytes, threads: int, folder: str, paths: list[str]) -> None:
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        # What the worker starts, such as a compiler, ends with it.
        self._reaper = Reaper([-os.getpid()])
        # The thread count changes the bits, so it is the caller's and not what Ray would choose.
        os.environ["OMP_NUM_THREADS"] = str(threads)
        with contextlib.suppress(OSError):
            os.chdir(folder)
        sys.path += [each for each in paths if each not in sys.path]
        import torch

        torch.set_num_threads(threads)
        self._build, self._stack, self._state = build, ExitStack(), None

    def call(self, function: Callable[..., Any], *args: Any) -> tuple[Any, SamebitsError | None]:
        try:
            if self._state is None:
                self._state = pickle.loads(self._build)(self._stack)
            return function(self._state, *args), None
        except SamebitsError as error:
            return None, error


class Cluster:
    def __init__(self, ray: Any, threads: int, paths: Iterable[str] = ()) -> None:
        self.ray, self.threads, self.paths = ray, threads, list(paths)

    @classmethod
    def joined(cls) -> "Cluster":
        """The cluster that this worker is part of."""
        return cls(optional_module("ray", "ray"), int(os.environ["OMP_NUM_THREADS"]), sys.path)

    @property
    def slots(self) -> int:
        """How many workers its cores have room for."""
        return int(self.ray.cluster_resources().get("CPU", 0)) // self.threads

    def nodes_with(self, resource: str) -> int:
        count = sum(node["Alive"] and node["Resources"].get(resource, 0) > 0 for node in self.ray.nodes())
        if not count:
            raise UsageError(f"No node of the Ray cluster has the resource {resource!r}: start one that has it.")
        return int(count)


class WorkerPool:
    def __init__(self, cluster: Cluster, build: Build, size: int, needs: Iterable[str] = ()) -> None:
        """`size` workers with cores of their own, or one without if it is 0. Given `needs`, they go where those are."""
        self._ray, resources = cluster.ray, dict.fromkeys(needs, _SLIVER)
        cores = cluster.threads if size and not resources else 0
        host = self._ray.remote(_Host).options(
            num_cpus=cores,
            num_gpus=resources.pop("GPU", 0),
            resources=resources,
            max_restarts=-1,
            max_task_retries=RESTARTS,
            scheduling_strategy="SPREAD",
        )
        setup = cloudpickle.dumps(build), cluster.threads, str(Path.cwd()), cluster.paths
        self._workers = [host.remote(*setup) for _ in range(max(1, size))]

    def __len__(self) -> int:
        return len(self._workers)

    def submit(self, worker: int, function: Callable[..., Any], *args: Any) -> Any:
        """Start `function(state, *args)` on a worker. It must give the same result if it has to run again."""
        return self._workers[worker % len(self)].call.remote(function, *args)

    def result(self, ticket: Any) -> Any:
        try:
            value, error = self._ray.get(ticket)
        except self._ray.exceptions.RayTaskError as failure:
            raise CannotRun(f"A Ray worker failed ({brief(failure.cause)}): try it without Ray.") from None
        except self._ray.exceptions.RayError as failure:
            raise CannotRun(f"A Ray worker kept dying ({brief(failure)}): try it without Ray.") from None
        if error is not None:
            raise error
        return value

    def on_all(self, function: Callable[..., T], *args: Any) -> list[T]:
        return [self.result(each) for each in [self.submit(worker, function, *args) for worker in range(len(self))]]

    def map(self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[tuple[tuple[Any, ...], T]]:
        """Each job with its result, as they finish. A job is drawn only when a worker is free for it."""
        waiting, idle = iter(jobs), list(range(len(self)))
        running: dict[Any, tuple[int, tuple[Any, ...]]] = {}
        while True:
            while idle and (job := next(waiting, None)) is not None:
                worker = idle.pop()
                running[self.submit(worker, function, *job)] = worker, job
            if not running:
                return
            (ticket,), _ = self._ray.wait(list(running))
            worker, job = running.pop(ticket)
            idle.append(worker)
            yield job, self.result(ticket)

    def close(self) -> None:
        while self._workers:
            self._ray.kill(self._workers.pop())
