"""Values that float16 cannot hold. The reference is cast as the backend is, so it could overflow too, and agree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits import floats, trees
from samebits.comparison.criteria.places import contrast, first_position, sample_of
from samebits.comparison.results import Fault
from samebits.reference.envelope import Envelope
from samebits.reference.events import is_mask
from samebits.reference.model import Truth
from samebits.reference.spread import step_size

_HALF = torch.float16
_REMEDY = "Use bfloat16 or float32 for it, or scale it down"


def ruined(got: Tensor, expected: Tensor) -> Tensor:
    """Where finite values became NaN, an infinity or something far from them. A mask may become minus infinity."""
    if got.shape != expected.shape or not expected.is_floating_point():
        return torch.zeros(expected.shape, dtype=torch.bool) if got.shape != expected.shape else got != expected
    masked = is_mask(expected, _HALF) & (got <= torch.finfo(_HALF).min / 2)
    far = floats.distance(got, expected) > 8 * step_size(expected, floats.epsilon(_HALF)) + torch.finfo(_HALF).tiny
    return far & expected.isfinite() & ~masked


def is_harmed(outputs: trees.Leaves, truth: Truth) -> bool:
    return any(ruined(got, truth.outputs[path]).any() for path, got in outputs.items() if path in truth.outputs)


def cast_fault(
    side: str, outputs: trees.Leaves, cast: Truth, uncast: Truth, lost: tuple[str, float], samples: Sequence[int]
) -> Fault | None:
    """The backend is wrong where float64 is too, once it is given the infinities that the cast made."""
    for path, got in outputs.items():
        if path in cast.outputs and path in uncast.outputs:
            expected = uncast.outputs[path]
            wrong = ruined(got, expected) & ruined(cast.outputs[path], expected)
            if (wrong := wrong & ~_differs(got, cast.outputs[path])).any():
                return _fault(side, f"{lost[0]} holds {lost[1]:.3g}", path, wrong, got, expected, samples)
    return None


def result_fault(side: str, outputs: trees.Leaves, envelope: Envelope, samples: Sequence[int]) -> Fault | None:
    """The backend is wrong where a simulation is too, and some result is beyond float16's range."""
    truth = envelope.truth
    for path, got in outputs.items():
        expected = truth.outputs[path]
        if not expected.is_floating_point() or not (truth.events.overflow or got.dtype == _HALF):
            continue
        if got.shape == expected.shape and not got.isfinite().all():
            wrong = ruined(got, expected) & got.isinf() & (got == expected.to(_HALF))
            if wrong.any():
                return _fault(side, "the output is too large", path, wrong, got, expected, samples)
        if truth.events.overflow and (wrong := ruined(got, expected)).any():
            simulated = envelope.simulated(0).get(path, expected)
            # An overflow has one outcome, where a tie or heavy rounding has many.
            if (wrong := wrong & ruined(simulated, expected) & ~_differs(got, simulated)).any():
                operator, size = truth.events.overflow
                cause = f"a result of {operator.strip('_')} reaches {size:.3g}"
                return _fault(side, cause, path, wrong, got, expected, samples)
    return None


def _differs(got: Tensor, simulated: Tensor) -> Tensor:
    return (
        ruined(got, simulated) | (got.isfinite() != simulated.isfinite())
        if got.shape == simulated.shape
        else got == got
    )


def _fault(
    side: str, cause: str, path: str, wrong: Tensor, got: Tensor, expected: Tensor, samples: Sequence[int]
) -> Fault:
    position = first_position(wrong & ~got.isfinite() if (wrong & ~got.isfinite()).any() else wrong)
    message = (
        f"an overflow: {cause}, and float16 ends at 65,504, so {contrast(path, position, got, expected, samples)}. "
        f"{_REMEDY}"
    )
    return Fault(side, "nonfinite", message, sample_of(position, expected, samples), path)
