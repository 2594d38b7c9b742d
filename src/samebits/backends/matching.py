"""Match the inputs and outputs of the user's own file with those of the model."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from samebits import trees
from samebits.backends.graph import Port
from samebits.errors import UsageError, first_few
from samebits.inputs.call import Call
from samebits.models.copying import signature_of
from samebits.models.onnx_graph.module import Outline

_DEFAULTS = {
    "attention_mask": "all ones",
    "pixel_mask": "all ones",
    "token_type_ids": "all zeros",
    "position_ids": "0, 1, 2 and so on",
}
"""Inputs that a tokenizer or processor makes, with what Transformers' models assume without them. Commonest first."""
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "input_values")


def _same_names(paths: Collection[str], names: Collection[str]) -> dict[str, str]:
    """For each path that has one, the name that equals it or its end. A number is a position, not a name."""
    if set(paths) == set(names):
        return {path: path for path in paths}
    words = [name for name in names if not name.isdecimal()]
    matched = {name: name for name in words if name in paths}
    for name in (name for name in words if name not in paths):
        if len(ending := [path for path in paths if path.endswith(f".{name}")]) == 1:
            matched.setdefault(ending[0], name)
    return matched


def _listed(names: Collection[str]) -> str:
    return first_few(list(names), 6)


def match_outputs(names: Mapping[str, object], paths: trees.Leaves) -> tuple[dict[str, str], list[str]]:
    """The name of the file's output for each of the model's paths that has one, in the model's order, and notes."""
    matched, notes = _same_names(paths, names), []
    if not matched and (len(names) == len(paths) or 1 in (len(names), len(paths))):
        matched = dict(zip(paths, names, strict=False))
    for path in (path for path in paths if path not in matched):
        # An output under another name is the next one of its shape and kind, and must not go unchecked.
        spare = (name for name, values in names.items() if name not in matched.values() and _alike(values, paths[path]))
        if (name := next(spare, None)) is not None:
            matched[path] = name
            notes.append(f"The file's {name} was taken for the model's {_output_title(path)}, by its shape.")
    if not matched:
        return {}, []
    if lacking := [_output_title(path) for path in paths if path not in matched]:
        compared = _listed([_output_title(path) for path in matched])
        notes.append(f"The file has nothing for the model's {_listed(lacking)}, so only {compared} could be compared.")
    if extra := [name for name in names if name not in matched.values()]:
        notes.append(f"The model has nothing for the file's {_listed(extra)}, which went unchecked.")
    return {path: matched[path] for path in paths if path in matched}, notes


def _alike(found: object, expected: Tensor) -> bool:
    if not isinstance(found, Tensor) or found.is_floating_point() != expected.is_floating_point():
        return False
    return found.ndim == expected.ndim and found.shape[1:] == expected.shape[1:]


def _output_title(path: str) -> str:
    return f"output {path}" if path[:1].isdecimal() or not path else path


def match_inputs(module: nn.Module, call: Call, ports: Sequence[Port], file: object) -> tuple[trees.Leaves, list[str]]:
    """The call's tensors under the file's input names, and notes on those that were supplied or left out."""
    given, names = _by_parameter(module, call), [port.name for port in ports]
    sources = {name: path for path, name in _same_names(given, names).items()}
    spare = [path for path in given if path not in sources.values()]
    needed = [name for name in names if name not in sources and name not in _DEFAULTS]
    if not sources:
        # The model has its own names for everything, so its further arguments may be these.
        optional = [name for name in _DEFAULTS if name in names][: max(0, len(spare) - len(needed))]
        needed = [name for name in names if name in needed or name in optional]
    if needed and len(needed) != len(spare):
        raise UsageError(
            f"{file} takes {_listed(names)}, but the call has {_listed(given)}: give one tensor for each of its inputs."
        )
    sources |= dict(zip(needed, spare, strict=False))
    feed, notes = {name: given[path] for name, path in sources.items()}, []
    for port in ports:
        if port.name not in sources:
            if not (like := _default_shape(port, feed)):
                raise UsageError(f"{file} takes {port.name}, and the call has nothing to make it from: give it.")
            feed[port.name] = _default(port, like)
            notes.append(f"The file takes {port.name}, which the call lacks, so it got {_DEFAULTS[port.name]}.")
    if unused := [path for path in given if path not in sources.values()]:
        notes.append(f"The file does not take {_listed(unused)}, so it ran without what the model was given there.")
    return {port.name: feed[port.name].to(port.dtype) for port in ports}, notes


def _by_parameter(module: nn.Module, call: Call) -> trees.Leaves:
    """The call's tensors by the names of the model's parameters, in the signature's order."""
    if isinstance(module, Outline):
        return dict(zip((port.name for port in module.inputs), module.bind(call.args, dict(call.kwargs)), strict=True))
    try:
        return trees.tensors(inspect.signature(signature_of(module)).bind(*call.args, **call.kwargs).arguments)
    except (TypeError, ValueError):
        return call.tensors


def _default_shape(port: Port, feed: trees.Leaves) -> tuple[int, ...] | None:
    """(samples, height, width) for a pixel mask and (samples, tokens) for the rest, unless the file fixes a size."""
    mains: Iterable[str] = ("pixel_values",) if port.name == "pixel_mask" else _MAIN_INPUTS
    main = next((feed[name] for name in (*mains, *feed) if name in feed), None)
    if main is None or main.ndim < 2:
        return None
    sizes = main.shape[-2:] if port.name == "pixel_mask" else main.shape[1:2]
    fixed = port.shape[1:] if port.shape and len(port.shape) == len(sizes) + 1 else sizes
    return len(main), *(want or have for want, have in zip(fixed, sizes, strict=True))


def _default(port: Port, shape: tuple[int, ...]) -> Tensor:
    if port.name == "position_ids":
        return torch.arange(shape[1]).repeat(shape[0], 1)
    return torch.zeros(shape) if port.name == "token_type_ids" else torch.ones(shape)
