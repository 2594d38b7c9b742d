"""Process-wide state: change it for a block and put it back. Threads take turns at it."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits import torch_private

T = TypeVar("T")
LOCK = threading.RLock()
"""Held while a setting is changed or relied on. Overlapping threads would each restore what the other had set."""


@contextmanager
def setting(read: Callable[[], T], write: Callable[[T], object], value: T | None) -> Iterator[None]:
    """Hold a global setting at `value`. None leaves it alone."""
    if value is None:
        yield
        return
    with LOCK:
        if (before := read()) == value:
            yield
            return
        write(value)
        try:
            yield
        finally:
            write(before)


def attribute(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    return setting(lambda: getattr(owner, name), lambda new: torch_private.set_flag(owner, name, new), value)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, leave the caller's inference mode, and restore both afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=devices), torch.inference_mode(False), torch.no_grad():
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run eagerly even where the user has wrapped the model, or a part of it, in `torch.compile`."""
    with LOCK, torch.compiler.set_stance("force_eager") if torch_private.dynamo_is_loaded() else nullcontext():
        yield


def fastpath(enabled: bool | None) -> AbstractContextManager[None]:
    """Whether `nn.MultiheadAttention` and the encoder layers may use their fused kernels."""
    return setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, enabled)


@contextmanager
def unfused() -> Iterator[None]:
    """Run attention and encoder layers as separate operators, so that an operator mode sees inside them."""
    with fastpath(False), sdpa_kernel(SDPBackend.MATH):
        yield
