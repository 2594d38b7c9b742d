"""Recurrent layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.table import numbers, operator, require


def _recur(
    cell: Callable[[int, Tensor, list[Tensor]], list[Tensor]],
    x: Tensor,
    initial: list[Tensor | None],
    shape: Sequence[int],
    direction: str,
) -> list[Tensor]:
    """Every step's first state, then the last of each state. `shape` is (directions, samples, hidden)."""
    sequences, lasts = [], []
    for side in range(shape[0]):
        state = [x.new_zeros(tuple(shape[1:])) if each is None else each[side] for each in initial]
        backwards, seen = side == 1 or direction == "reverse", []
        for step in x.flip(0) if backwards else x:
            state = cell(side, step, state)
            seen.append(state[0])
        sequences.append(torch.stack(seen[::-1] if backwards else seen))
        lasts.append(state)
    return [torch.stack(sequences, 1), *(torch.stack(each) for each in zip(*lasts, strict=True))]


def _biases(x: Tensor, weight: Tensor, bias: Tensor | None, lengths: Tensor | None, usual: bool) -> Sequence[Tensor]:
    if not usual or any(each != len(x) for each in numbers(lengths)):
        # ONNX's evaluator would pass over these settings without a word.
        raise NotImplementedError("a recurrent layer with its own lengths, activations or clipping")
    return (weight.new_zeros(len(weight), 2 * weight.shape[1]) if bias is None else bias).chunk(2, 1)


@operator("LSTM")
def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    **other: Any,
) -> list[Tensor]:
    usual = other.pop("activations", None) in (None, ["Sigmoid", "Tanh", "Tanh"] * len(w)) and not any(other.values())
    biases = _biases(x.transpose(0, layout), w, b, lengths, usual)
    require(not layout and peepholes is None)

    def cell(side: int, step: Tensor, state: list[Tensor]) -> list[Tensor]:
        gates = functional.linear(step, w[side], biases[0][side]) + functional.linear(
            state[0], r[side], biases[1][side]
        )
        admit, emit, forget, new = gates.chunk(4, 1)
        memory = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return [emit.sigmoid() * memory.tanh(), memory]

    return _recur(cell, x, [h, c], (len(w), x.shape[1], r.shape[2]), direction)


@operator("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    **other: Any,
) -> list[Tensor]:
    usual = other.pop("activations", None) in (None, ["Sigmoid", "Tanh"] * len(w)) and not any(other.values())
    biases = _biases(x.transpose(0, layout), w, b, lengths, usual)
    require(not layout)

    def cell(side: int, step: Tensor, state: list[Tensor]) -> list[Tensor]:
        given = functional.linear(step, w[side], biases[0][side]).chunk(3, 1)
        held = functional.linear(state[0], r[side], biases[1][side]).chunk(3, 1)
        update, reset = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
        if linear_before_reset:
            recalled = reset * held[2]
        else:
            recalled = functional.linear(reset * state[0], r[side], biases[1][side]).chunk(3, 1)[2]
        return [(1 - update) * (given[2] + recalled).tanh() + update * state[0]]

    return _recur(cell, x, [h], (len(w), x.shape[1], r.shape[2]), direction)
