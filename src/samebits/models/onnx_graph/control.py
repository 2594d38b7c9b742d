"""Subgraphs, and the sequences and optional values that pass through them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.models.onnx_graph.table import OPERATORS, numbers, operator, require

Graph = Callable[[list[Any]], list[Any]]
Tensors = tuple[Tensor, ...]
"""A sequence. An operator's several outputs are a list."""

OPERATORS |= {
    "If": lambda condition, *, then_branch, else_branch: (then_branch if condition else else_branch)([]),
    "Optional": lambda value=None, type=None: value,
    "OptionalGetElement": lambda value: value,
    "OptionalHasElement": lambda value=None: torch.tensor(value is not None),
    "SequenceEmpty": lambda dtype=1: (),
    "SequenceConstruct": lambda *items: items,
    "SequenceAt": lambda items, position: items[int(position)],
    "SequenceLength": lambda items: torch.tensor(len(items)),
    "ConcatFromSequence": lambda items, *, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(items, axis),
}


@operator("Loop")
def _loop(trips: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Graph) -> list[Any]:
    require(trips is not None or condition is not None, "no trip count and no condition")
    going, state, gathered = torch.tensor(True) if condition is None else condition, list(initial), []
    for trip in itertools.count() if trips is None else range(int(trips)):
        if condition is not None and not going:
            break
        going, *results = body([torch.tensor(trip), going, *state])
        state = results[: len(state)]
        gathered.append(results[len(state) :])
    return [*state, *(torch.stack(steps) for steps in zip(*gathered, strict=True))]


@operator("Scan")
def _scan(
    *inputs: Any,
    opset: int,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    def scan(given: Sequence[Tensor]) -> list[Tensor]:
        state, gathered = list(given[:-num_scan_inputs]), []
        scanned = itertools.zip_longest(given[-num_scan_inputs:], scan_input_axes, scan_input_directions)
        for step in zip(*(x.unbind(axis or 0)[:: -1 if back else 1] for x, axis, back in scanned), strict=True):
            results = body([*state, *step])
            state = results[: len(state)]
            gathered.append(results[len(state) :])
        stacked = itertools.zip_longest(zip(*gathered, strict=True), scan_output_axes, scan_output_directions)
        return [*state, *(torch.stack(steps[:: -1 if back else 1], axis or 0) for steps, axis, back in stacked)]

    if opset >= 9:
        return scan(inputs)
    # The first version has a batch axis.
    require(inputs[0] is None, "sequence lengths")
    return [torch.stack(rows) for rows in zip(*map(scan, zip(*inputs[1:], strict=True)), strict=True)]


@operator("SequenceInsert")
def _insert(items: Tensors, item: Tensor, position: Tensor | None = None) -> Tensors:
    place = len(items) if position is None else int(position)
    return (*items[:place], item, *items[place:])


@operator("SequenceErase")
def _erase(items: Tensors, position: Tensor | None = None) -> Tensors:
    place = range(len(items))[-1 if position is None else int(position)]
    return items[:place] + items[place + 1 :]


@operator("SplitToSequence")
def _split_to_sequence(x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> Tensors:
    if split is None:
        return tuple(x.split(1, axis) if keepdims else x.unbind(axis))
    return tuple(x.split(numbers(split) if split.ndim else int(split), axis))


@operator("SequenceMap")
def _map(items: Tensors, *others: Any, body: Graph, outputs: int) -> list[Tensors]:
    columns = [other if isinstance(other, tuple) else [other] * len(items) for other in others]
    results = [body(list(row)) for row in zip(items, *columns, strict=True)]
    return [tuple(row[place] for row in results) for place in range(outputs)]
