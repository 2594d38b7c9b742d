"""How many outcomes an honest backend may have that no simulated backend had.

Simulations cannot list every way to break a tie among thousands. But each is one more honest backend, so the outcomes
that only one of them had say how many new ones to expect of the next (Good and Turing's estimate).
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FALSE_ALARMS = 1e-6


@dataclass(frozen=True)
class Unexplained:
    """A discrete outcome that no tie or threshold explains."""

    path: str
    position: tuple[int, ...] = ()
    words: str = ""
    """What is wrong, to follow the output's name. Empty if it is the value at `position`."""
    kind: Literal["values", "shape"] = "values"
    final: bool = False
    """The simulations so far never varied there, so many more would not help."""


def rare_below(runs: int) -> int:
    """If every outcome came up this often, another one as likely would hardly have stayed unseen."""
    return min(14, max(3, runs // 8))


def allowance(unique: NDArray[np.int64]) -> int:
    """`unique` has, for each plain simulation, the number of outcomes that no other run had."""
    from scipy.stats import nbinom

    # A Poisson count whose rate is itself estimated. One new choice can also bring many new values with it.
    independent = nbinom.isf(FALSE_ALARMS, unique.sum() + 1, len(unique) / (len(unique) + 1))
    typical, most = np.median(unique), unique.max()
    return int(max(independent, typical + 3 * (most - typical)))
