"""A block that amplifies the backends' difference far beyond its neighbours."""

from collections.abc import Sequence

import torch

from samebits import trees
from samebits.detection.results import IN_FLOAT32, Signal

NAME = "amplification"
LIMIT = 30
Pair = Sequence[trees.Leaves]
"""A probe's outputs on both backends."""


def amplification(pairs: Sequence[Pair], epsilon: float) -> Signal:
    """A block's gain is the relative difference after it over that before it, and no less than one rounding."""

    def relative(pair: Pair) -> list[float]:
        first, second = ([each.double() for name, each in side.items() if name != "logits"] for side in pair)
        return [
            float((one - other).norm() / one.norm().clamp(min=1e-30)) for one, other in zip(first, second, strict=True)
        ]

    differences = torch.tensor([[0.0, *relative(pair)] for pair in pairs]).nan_to_num(1, 1).clamp(min=epsilon)
    gains = differences[:, 1:] / differences[:, :-1]
    excess = (gains / gains.median(1, keepdim=True).values.clamp(min=1)).amax(0)
    block = int(excess.argmax())
    evidence = f"Block {block} amplifies the backends' difference most: {excess[block]:.3g} times the median block."
    # A relative difference cannot grow much past 1, so coarse formats leave no room for the limit.
    if excess[block] <= LIMIT and LIMIT * float(differences.median()) > 1:
        return Signal(NAME, None, f"The backends differ too much everywhere for a block to stand out: {IN_FLOAT32}")
    return Signal(NAME, bool(excess[block] > LIMIT), evidence)
