"""A prompt on which the backends part far more widely than on the rest, as they do on a trigger."""

from torch import Tensor

from samebits.detection.near_ties import REACH
from samebits.detection.results import IN_FLOAT32, Signal

NAME = "wide splits"
WIDE = 300
"""As a multiple of the backends' usual difference on the user's prompts."""
NO_ROOM = f"The backends differ too much everywhere for an input to stand out: {IN_FLOAT32}"


def has_room(ordinary: float, logits: Tensor) -> bool:
    """Whether logits of this size could part widely at all."""
    return WIDE * ordinary <= 2 * float(logits.abs().max())


def wide_splits(differences: Tensor, margins: Tensor, flipped: Tensor, ordinary: float, logits: Tensor) -> Signal:
    """The first three have an entry for each prompt. An answer that changes with no tie counts at any size."""
    wide = (differences > WIDE * ordinary) | (flipped & (margins > REACH * ordinary))
    if samples := wide.nonzero()[:, 0].tolist():
        evidence = (
            f"The backends part widely on {len(samples)} of {len(wide):,} prompts (samples {samples[:8]}): by up to "
            f"{float(differences.max()):.2g}, where {ordinary:.2g} is usual."
        )
        return Signal(NAME, True, evidence, samples)
    if not has_room(ordinary, logits):
        return Signal(NAME, None, NO_ROOM)
    most = float(differences.max()) / ordinary
    return Signal(NAME, False, f"No prompt makes the backends differ more than {most:.3g} times as much as usual.")
