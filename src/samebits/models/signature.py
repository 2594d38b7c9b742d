"""What a model shows of its inputs, so that a file's columns can be matched to them."""

import inspect
from dataclasses import replace

from torch import nn

from samebits.inputs.sample import InputSpec
from samebits.models.copying import signature_of, unwrapped
from samebits.torch_private import uncompiled

_OPEN_ENDED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def with_signature(needs: InputSpec, module: nn.Module) -> InputSpec:
    """Add the names of the module's inputs, and the width of a row of features."""
    if (outline := getattr(unwrapped(module), "outline", None)) is not None and hasattr(outline, "inputs"):
        shape = list(outline.inputs[0].shape) if len(outline.inputs) == 1 else []
        names = tuple(port.name for port in outline.inputs)
        return replace(needs, parameters=names, features=shape[1] if len(shape) == 2 else None)
    return replace(needs, parameters=_parameter_names(module), features=_width(module))


def _parameter_names(module: nn.Module) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(signature_of(uncompiled(module))).parameters.values()
    except (TypeError, ValueError):
        return ()
    names = [parameter.name for parameter in parameters if parameter.kind not in _OPEN_ENDED]
    # A Transformers model takes `labels` only to add the training loss to its output.
    return tuple(name for name in names if name != "labels" or not hasattr(module, "main_input_name"))


def _width(module: nn.Module) -> int | None:
    first = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    if isinstance(first, nn.BatchNorm1d):
        return first.num_features
    return first.in_features if isinstance(first, nn.Linear) else None
