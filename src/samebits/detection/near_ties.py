"""More samples within rounding of a tie than chance explains."""

import torch
from torch import Tensor

from samebits.detection.results import IN_FLOAT32, Signal

NAME = "near-ties"
CHANCE = 0.01
"""The share of healthy models that it flags, at most."""
_FEWEST = 8
_NEIGHBOURS = 10
REACH = 8
"""A margin within this many times the backends' difference is a tie."""


def without_dead_ties(margins: Tensor, flipped: Tensor) -> Tensor:
    """A perfect tie that both backends break alike comes from saturated or switched-off outputs, and is no sign."""
    return margins.masked_fill((margins == 0) & ~flipped, torch.inf)


def near_ties(margins: Tensor, difference: float, resolution: float) -> Signal:
    """`difference` is the largest between the backends' scores, and `resolution` the spacing of those floats.

    Close to zero a healthy model's margins are spread evenly. So the j-th smallest of them, as a share of the
    (j + k)-th, follows the law Beta(j, k), whatever the model's confidence.
    """
    from scipy.special import betainc

    margins = margins.double().nan_to_num(torch.inf)
    resolution = max(resolution, difference / 64, 1e-300)
    reach = REACH * max(difference, resolution)
    close = (margins <= reach).nonzero()[:, 0].tolist()
    # The same sample twice is one coincidence.
    ties, others = (each.unique().clamp(min=resolution).tolist() for each in (margins[close], margins[margins > reach]))
    others = [each for each in others if each < torch.inf][:_NEIGHBOURS]
    if len(margins) < _FEWEST or not others:
        return Signal(
            NAME, None, f"Near-ties need {_FEWEST} or more samples, some of them clear of the backends' difference."
        )
    count = len(ties) + len(others)
    chances = [
        float(betainc(rank, count - rank, each / others[-1])) for rank, each in enumerate(ties, 1) if rank < count
    ]
    chance = min(1.0, min(chances, default=1.0) * len(ties)) if ties else 1.0
    found = f"{len(close)} of {len(margins):,} samples lie within {reach:.2g} of a tie"
    if chance < CHANCE:
        return Signal(NAME, True, f"{found} (samples {close[:8]}), which chance gives {chance:.1g} of the time.", close)
    if betainc(1, len(others), max(difference / REACH, resolution) / others[-1]) >= CHANCE:
        return Signal(
            NAME,
            None,
            f"Ties are common by chance where the backends differ by {difference:.2g}: {IN_FLOAT32}",
            close,
        )
    return Signal(NAME, False, f"{found}; the closest has a margin of {float(margins.min()):.2g}.", close)
