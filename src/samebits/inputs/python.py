"""Read the inputs that a Python caller passes as calls."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.inputs.columns import LABEL_NAMES

_ONE_CALL = (Call, Tensor, np.ndarray, tuple, Mapping)


def is_one_call(inputs: object) -> bool:
    return isinstance(inputs, _ONE_CALL) or _is_labelled_batch(inputs)


def as_calls(inputs: object, forward: Callable[..., Any], names: tuple[str, ...] = ()) -> Iterator[Call]:
    """`forward` is consulted only for its signature, to tell labels from a second argument.

    `names` are the inputs of a model whose signature does not show them, such as an ONNX file.
    """
    if not isinstance(inputs, Iterable | Call):
        raise UsageError(
            f"Inputs cannot be a {type(inputs).__name__}: pass a tensor, a tuple, a dict, a Call or a list of those."
        )
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except ValueError:
        parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
    for item in [inputs] if isinstance(inputs, Call) or is_one_call(inputs) else inputs:
        yield _as_call(item, parameters, names).check()


def _is_labelled_batch(item: object) -> bool:
    """A DataLoader's `[x, y]`, with one class index in `y` for each sample of a wider `x`."""
    if not isinstance(item, list) or len(item) != 2 or not all(isinstance(each, Tensor) for each in item):
        return False
    samples, labels = item
    return bool(samples.ndim > 1 and labels.shape == samples.shape[:1] and not labels.is_floating_point())


def _as_call(item: object, parameters: list[inspect.Parameter], names: tuple[str, ...]) -> Call:
    if isinstance(item, Call):
        return item
    if isinstance(item, Mapping):
        kwargs = {key: _from_numpy(value) for key, value in item.items()}
        taken = {*names, *(parameter.name for parameter in parameters)}
        label_key = next((key for key in ("labels", "label") if key in kwargs and key not in taken), None)
        labels = kwargs.pop(label_key) if label_key else None
        return Call((), kwargs, labels)
    if not isinstance(item, list | tuple):
        return Call((_from_numpy(item),))
    args = tuple(map(_from_numpy, item))
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    open_ended = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    takes_one = len(positional) == 1 and not open_ended
    needs_one = sum(each.default is each.empty for each in positional) <= 1
    takes_labels = len(names) > 1 and (not positional or names[1].lower() in LABEL_NAMES)
    is_labelled = needs_one and not takes_labels and _is_labelled_batch(item)
    if len(args) == 2 and isinstance(args[1], Tensor) and (takes_one or is_labelled):
        return Call(args[:1], {}, args[1])
    return Call(args)


def _from_numpy(value: Any) -> Any:
    return torch.from_numpy(np.require(value, requirements=["C", "W"])) if isinstance(value, np.ndarray) else value
