"""The faults that take no envelope to see: other names, shapes or dtypes, and NaN or infinity in the wrong place."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.criteria.observed import Seen
from samebits.comparison.criteria.places import contrast, first_position, sample_of
from samebits.comparison.results import Fault
from samebits.errors import first_few
from samebits.reference.model import Truth


def malformed(seen: Seen, outputs: trees.Leaves, truth: Truth, samples: Sequence[int]) -> Fault | None:
    """`outputs` are those of `seen`, named as the model names them."""
    if fault := _wrong_names(seen, outputs, truth.outputs):
        return fault
    for path, got in outputs.items():
        expected, dtype = truth.outputs[path], truth.dtypes[path]
        # A length that hangs on a threshold is for the simulations to judge.
        if got.shape != expected.shape and not (truth.events.chooses and got.ndim == expected.ndim):
            return wrong_shape(seen.side, path, got, expected)
        if got.dtype != dtype and not (seen.any_float_type and got.is_floating_point() and dtype.is_floating_point):
            message = f"is {floats.dtype_name(got.dtype)}, not {floats.dtype_name(dtype)}"
            return Fault(seen.side, "dtype", f"the wrong dtype: {trees.output_name(path)} {message}", None, path)
        if got.shape == expected.shape:
            wrong = floats.distance(got, expected) == torch.inf
            if (wrong := wrong & (floats.real(got) != floats.real(expected.to(got.dtype)))).any():
                position = first_position(wrong)
                message = f"NaN or infinity in the wrong place: {contrast(path, position, got, expected, samples)}"
                return Fault(seen.side, "nonfinite", message, sample_of(position, expected, samples), path)
    return None


def wrong_shape(side: str, path: str, got: Tensor, expected: Tensor) -> Fault:
    message = f"{trees.output_name(path)} is {tuple(got.shape)} where the model gives {tuple(expected.shape)}"
    return Fault(side, "shape", f"the wrong shape: {message}", None, path)


def _wrong_names(seen: Seen, outputs: trees.Leaves, expected: trees.Leaves) -> Fault | None:
    unknown, missing = [path for path in outputs if path not in expected], [p for p in expected if p not in outputs]
    if not unknown and (not missing or (seen.partial and outputs)):
        return None
    if len(outputs) == len(expected):
        return Fault(
            seen.side, "shape", f"the wrong outputs: {_names(unknown)} where the model gives {_names(missing)}"
        )
    message = f"the wrong shape: {len(outputs)} outputs for {len(expected)}"
    if len(unknown) < len(outputs):
        message += f", with {_names(unknown)}" * bool(unknown) + f", without {_names(missing)}" * bool(missing)
    return Fault(seen.side, "shape", message)


def _names(paths: Iterable[str]) -> str:
    return first_few([repr(path) for path in paths], 5)
