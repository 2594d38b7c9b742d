"""Convert a model as seldom as a deployment would, so that a size which a conversion froze gives wrong outputs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from samebits.backends.graph import Graph, Outputs, SizeLog
from samebits.errors import CannotRun, brief
from samebits.inputs.call import Call
from samebits.trees import Leaves

OpenAxes = tuple[tuple[int, ...], ...]
"""For each tensor of a call, the axes that are to take any length."""


def input_names(call: Call) -> list[str]:
    return [f"input_{place}" for place in range(len(call.tensors))]


def as_feed(call: Call) -> Leaves:
    return dict(zip(input_names(call), call.tensors.values(), strict=True))


@dataclass(frozen=True, eq=False)
class Conversion:
    graph: Graph
    template: Any
    """The structure that the model returned for the example."""
    shapes: str
    """Those of the example."""


class Conversions:
    """The graphs made for calls of one form. A call runs on the oldest that accepts it."""

    def __init__(self, convert: Callable[[Call, OpenAxes], Conversion], opens_every_axis: bool) -> None:
        """Unless the converter `opens_every_axis` by default, an axis is opened once it has had two lengths."""
        self._convert, self._opens_every_axis = convert, opens_every_axis
        self.made: list[Conversion] = []
        self._examples: list[Call] = []
        self._tried: set[tuple[str, OpenAxes]] = set()
        self._failed: set[tuple[Conversion, str]] = set()
        self._first_failure: str | None = None
        self._sizes = SizeLog()

    def run(self, call: Call) -> tuple[Outputs, Any]:
        """The outputs, and the structure in which the model returns them."""
        feed, shapes = as_feed(call), call.describe()
        self._sizes.add(feed)
        for conversion in self._candidates(call):
            if not conversion.graph.accepts(feed) or (conversion, shapes) in self._failed:
                continue
            try:
                return conversion.graph.run(feed), conversion.template
            except Exception as error:
                if conversion.shapes == shapes:
                    raise
                # An error refuses a shape as plainly as a fixed axis does.
                self._failed.add((conversion, shapes))
                self._first_failure = self._first_failure or (
                    f"The conversion for {conversion.shapes} has open axes but fails on {shapes} ({brief(error)}), "
                    "so the model was converted again: one conversion will not serve all these shapes."
                )
        raise CannotRun(f"The conversion for {shapes} refuses those same shapes: give your own export with file=.")

    def notes(self) -> list[str]:
        untested = self._sizes.untested(self.made[0].graph.ports) if self.made else None
        return [note for note in (self._first_failure, untested) if note]

    def _candidates(self, call: Call) -> Iterator[Conversion]:
        """The existing conversions, then a new one with open axes, then one for this call's shapes alone."""
        yield from list(self.made)
        self._examples.append(call.copy())
        example, axes = self._open_example(call)
        if any(axes) and (example.describe(), axes) not in self._tried:
            self._tried.add((example.describe(), axes))
            with suppress(CannotRun):
                yield self._add(example, axes)
        yield self._add(call, ((),) * len(axes))

    def _add(self, example: Call, axes: OpenAxes) -> Conversion:
        self.made.append(self._convert(example, axes))
        return self.made[-1]

    def _open_example(self, call: Call) -> tuple[Call, OpenAxes]:
        """The call to convert from, and the axes to leave open."""
        if self._opens_every_axis:
            # A trace of a single token takes decoding's shortcuts, so nobody would serve longer texts with it.
            return call, tuple(
                tuple(
                    axis for axis, size in enumerate(tensor.shape) if tensor.is_floating_point() or not axis or size > 1
                )
                for tensor in call.tensors.values()
            )
        axes = tuple(map(self._sizes.varying_axes, input_names(call)))

        def can_open(example: Call) -> bool:
            # torch.export fixes every axis of length 1.
            tensors = zip(example.tensors.values(), axes, strict=True)
            return all(tensor.shape[axis] > 1 for tensor, varying in tensors for axis in varying)

        # The earliest example, so that this call runs on a graph that was not made for it.
        return next(filter(can_open, self._examples), call), axes
