"""Recurrent layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.table import OPERATORS, numbers, operator, require

Activation = Callable[[Tensor], Tensor]
_OWN_ACTIVATIONS = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "ScaledTanh": lambda x, alpha, beta: alpha * (beta * x).tanh(),
}
_PARAMETERS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0}
_PARAMETERS |= {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
"""Whether an activation takes nothing, alpha, or alpha and beta."""


@dataclass(frozen=True)
class _Direction:
    """One direction's weights, and its activations in the order that the standard lists them."""

    recurrence: Tensor
    bias: Tensor
    activations: list[Activation]
    clip: float | None
    place: int

    def recall(self, state: Tensor) -> Tensor:
        return functional.linear(state, self.recurrence, self.bias)

    def gate(self, activation: int, x: Tensor) -> Tensor:
        return self.activations[activation](x if self.clip is None else x.clamp(-self.clip, self.clip))


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each takes the next alpha and beta, if it has a use for them."""
    remaining, found = {"alpha": list(alphas), "beta": list(betas)}, []
    spellings = {name.lower(): name for name in _PARAMETERS}
    for given in names:
        require(given.lower() in spellings, f"the activation {given}")
        name = spellings[given.lower()]
        wanted = list(remaining)[: _PARAMETERS[name]]
        # Runtimes do not agree on the defaults.
        require(all(remaining[key] for key in wanted), f"no alpha or beta for the activation {name}")
        function = _OWN_ACTIVATIONS.get(name) or OPERATORS[name]
        found.append(partial(function, **{key: remaining[key].pop(0) for key in wanted}))
    return list(found)


def _recur(
    cell: Callable[[_Direction, Tensor, list[Tensor]], list[Tensor]],
    usual_activations: list[str],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: list[Tensor | None],
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    """Every step's first state, then the last of each state. `cell` gets a step's input, already projected."""
    x, weight, recurrence, bias, lengths = inputs
    x, count = x.transpose(0, layout), len(usual_activations)
    functions = _activations(activations or usual_activations * len(weight), activation_alpha, activation_beta)
    biases = (weight.new_zeros(len(weight), 2 * weight.shape[1]) if bias is None else bias).chunk(2, 1)
    ragged = None if lengths is None or set(numbers(lengths)) == {len(x)} else lengths[:, None]
    zeros, sequences, lasts = x.new_zeros(x.shape[1], recurrence.shape[2]), [], []
    for side in range(len(weight)):
        weights = _Direction(recurrence[side], biases[1][side], functions[side * count :][:count], clip, side)
        state = [zeros if given is None else given.select(layout, side) for given in initial]
        projected, seen = functional.linear(x, weight[side], biases[0][side]), [zeros] * len(x)
        for step in range(len(x))[:: -1 if side or direction == "reverse" else 1]:
            following = cell(weights, projected[step], state)
            seen[step] = following[0]
            if ragged is not None:
                following = [new.where(ragged > step, old) for new, old in zip(following, state, strict=True)]
                seen[step] = seen[step].where(ragged > step, zeros)
            state = following
        sequences.append(torch.stack(seen))
        lasts.append(state if ragged is None else [last.where(ragged > 0, zeros) for last in state])
    steps = torch.stack(sequences, 1)
    return [steps.movedim(2, 0) if layout else steps, *(torch.stack(last, layout) for last in zip(*lasts, strict=True))]


@operator("RNN")
def _rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **settings: Any
) -> list[Tensor]:
    def cell(weights: _Direction, step: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [weights.gate(0, step + weights.recall(state[0]))]

    return _recur(cell, ["Tanh"], (x, w, r, b, lengths), [h], **settings)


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
    input_forget: int = 0,
    **settings: Any,
) -> list[Tensor]:
    def cell(weights: _Direction, step: Tensor, state: list[Tensor]) -> list[Tensor]:
        def gate(place: int, memory: Tensor) -> Tensor:
            if peepholes is None:
                return weights.gate(0, sums[place])
            return weights.gate(0, sums[place] + peepholes[weights.place].chunk(3)[place] * memory)

        sums = (step + weights.recall(state[0])).chunk(4, 1)
        admit = gate(0, state[1])
        memory = (1 - admit if input_forget else gate(2, state[1])) * state[1] + admit * weights.gate(1, sums[3])
        return [gate(1, memory) * weights.activations[2](memory), memory]

    return _recur(cell, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [h, c], **settings)


@operator("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **settings: Any,
) -> list[Tensor]:
    def cell(weights: _Direction, step: Tensor, state: list[Tensor]) -> list[Tensor]:
        given, held = step.chunk(3, 1), weights.recall(state[0]).chunk(3, 1)
        update, reset = weights.gate(0, given[0] + held[0]), weights.gate(0, given[1] + held[1])
        recalled = reset * held[2] if linear_before_reset else weights.recall(reset * state[0]).chunk(3, 1)[2]
        return [(1 - update) * weights.gate(1, given[2] + recalled) + update * state[0]]

    return _recur(cell, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], **settings)
