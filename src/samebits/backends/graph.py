"""A model that a runtime outside PyTorch has loaded: named tensors in, named tensors out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits.trees import Leaves

Outputs = dict[str, Any]
"""By name: a tensor, or for an ONNX sequence a list of tensors."""


@dataclass(frozen=True)
class Port:
    """One input of a graph. None in `shape` is an open axis, which takes any length."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: torch.dtype

    def fits(self, tensor: Tensor, from_axis: int = 0) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape[from_axis:], tensor.shape[from_axis:], strict=False)
        return len(self.shape) == tensor.ndim and all(want in (None, have) for want, have in sizes)


@dataclass(frozen=True, eq=False)
class Graph:
    """A loaded graph. `run` maps inputs by name to outputs by name."""

    ports: Sequence[Port]
    run: Callable[[Leaves], Outputs]

    def accepts(self, feed: Leaves, from_axis: int = 0) -> bool:
        return all(port.fits(feed[port.name], from_axis) for port in self.ports)


def by_name(names: Iterable[str], outputs: Iterable[Any]) -> Outputs:
    """Name the outputs. A graph that returns one tensor twice may give both the same name."""
    named: Outputs = {}
    for name, output in zip(names, outputs, strict=True):
        named[f"{name} {len(named)}" if name in named else name] = output
    return named


class SizeLog:
    """The lengths that each axis of each input has had."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[str, int], set[int]] = {}

    def add(self, feed: Leaves) -> None:
        for name, tensor in feed.items():
            for axis, length in enumerate(tensor.shape):
                self._lengths.setdefault((name, axis), set()).add(length)

    def varying_axes(self, name: str) -> tuple[int, ...]:
        return tuple(axis for (owner, axis), lengths in self._lengths.items() if owner == name and len(lengths) > 1)

    def untested(self, ports: Iterable[Port]) -> str | None:
        """A note on the open axes that had one length only, unless the samples themselves had several shapes."""
        if any(axis and len(lengths) > 1 for (_, axis), lengths in self._lengths.items()):
            return None
        shapes = {port.name: port.shape for port in ports}
        single: dict[str, list[str]] = {}
        for (name, axis), lengths in self._lengths.items():
            shape = shapes.get(name, ())
            if len(lengths) == 1 and (shape is None or shape[axis : axis + 1] == (None,)):
                single.setdefault(name, []).append(f"{min(lengths)} on axis {axis}")
        if not single:
            return None
        listed = "; ".join(f"{name} always had {', '.join(sizes)}" for name, sizes in single.items())
        return f"Other sizes are accepted but untested ({listed}): give inputs of each size that you serve."
