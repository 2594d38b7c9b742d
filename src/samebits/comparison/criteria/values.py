"""Describe values that rounding does not explain, and what they look like instead."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.criteria.form import wrong_shape
from samebits.comparison.criteria.places import contrast, place_of, sample_of
from samebits.comparison.results import Fault
from samebits.reference.envelope import Envelope
from samebits.reference.spread import Excess

_FEWEST_FOR_A_PATTERN = 4
_RUNS_FOR_A_PRECISION = 6


def wrong_values(side: str, outputs: trees.Leaves, envelope: Envelope, excess: Excess, samples: Sequence[int]) -> Fault:
    path, position, unexplained = excess.path, excess.position, excess.unexplained
    got, expected = outputs[path], envelope.truth.outputs[path]
    sample = sample_of(position, expected, samples)
    if unexplained and unexplained.words:
        text = f"{place_of(path, position, expected, samples)} {unexplained.words}"
        if unexplained.kind == "shape":
            return Fault(side, "shape", f"the wrong shape: {text}", sample, path)
        return Fault(side, "values", f"wrong values: {text}, and no tie or threshold explains it", sample, path)
    if got.shape != expected.shape:
        return wrong_shape(side, path, got, expected)
    text = contrast(path, position, got, expected, samples)
    if unexplained or envelope.spreads[path].exact:
        return Fault(side, "values", f"wrong values: {text}, and no tie explains it", sample, path)
    text += f", {excess.ratio:.3g} times what rounding explains"
    if pattern := _constant_error(got, expected):
        # Declaring a lower precision, as the message below advises, would hide this one.
        return Fault(side, "values", f"wrong values: {text}; most are {pattern}", sample, path)
    if dtype := _lower_precision(outputs, path, envelope):
        message = (
            f"wrong values, of the size that less precision ({floats.dtype_name(dtype)}) gives: {text}. "
            f"Raise its precision, or declare it with dtype={floats.dtype_option(dtype)}"
        )
        return Fault(side, "precision", message, sample, path)
    return Fault(side, "values", f"wrong values: {text}", sample, path)


def _lower_precision(outputs: trees.Leaves, path: str, envelope: Envelope) -> torch.dtype | None:
    """The half-precision format whose rounding would explain the errors, if there is one."""
    halves, values, reference = [torch.bfloat16, torch.float16], floats.real(outputs[path]), envelope.reference
    if values.numel() < _FEWEST_FOR_A_PATTERN:
        return None
    # Values that all fit a half-precision format name it better than the size of their errors does.
    holding = [dtype for dtype in halves if not floats.distance(values, values.to(dtype)).any()]
    for dtype in holding[:1] or reversed(halves):
        if floats.epsilon(dtype) > 2 * max(floats.epsilon(reference.working), reference.coarsest):
            fit = envelope.coarser(floats.epsilon(dtype)).settle(outputs, _RUNS_FOR_A_PRECISION)
            if fit.ratio <= 1 and (holding or 0.1 < fit.overall < 1.5):
                return dtype
    return None


def _constant_error(got: Tensor, expected: Tensor) -> str | None:
    """Rounding scatters its errors. Says so if these are nearly all one factor or one offset instead."""
    got, expected = (floats.real(each).double().flatten() for each in (got, expected))
    telling = got.isfinite() & expected.isfinite() & (expected != 0)
    error, expected = (got - expected)[telling], expected[telling]
    if len(error) < _FEWEST_FOR_A_PATTERN:
        return None
    found = []
    for errors, words in ((error / expected, "{:.3g} of their size"), (error, "{:.3g}")):
        if typical := float(errors.median()):
            scatter = (errors / typical - 1).abs().kthvalue(math.ceil(0.9 * len(errors))).values
            found.append((float(scatter), f"off by about {words.format(typical)}"))
    scatter_of_best, pattern = min(found, default=(math.inf, None))
    return pattern if scatter_of_best < 0.3 else None
