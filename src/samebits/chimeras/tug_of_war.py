"""Algorithm 1 of Möller et al., "Adversarial Inputs for Linear Algebra Backends" (2025).

Each backend pulls the input towards a class of its own, which draws it onto the boundary between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from samebits.chimeras.box import Box
from samebits.chimeras.domain import Point
from samebits.chimeras.objectives import cross_entropy
from samebits.chimeras.target import SampleSearch


@dataclass(frozen=True)
class TugOfWar:
    step: float = 2.0
    """The paper gives none. docs/chimera-study.md says how this one was tuned."""
    warm_up: int = 2000
    """Steps in which the first backend alone pulls towards every class."""
    joint: int = 3000
    quantised: bool = True
    """False is the paper's ablation: gradients at the unrounded point, which is rounded only to be checked."""

    def __call__(self, hunt: SampleSearch) -> Iterator[Point]:
        box, classes = Box(hunt.space), list(hunt.classes)
        w, last, pull = box.start, None, box.start
        for step in range(self.warm_up + self.joint):
            free = box.point(w)
            valid = hunt.space.quantise(free)
            # Small steps often round to the same input, whose gradients and answers are already known.
            moved = last is None or step == self.warm_up or not np.array_equal(valid, last)
            if moved or not self.quantised:
                at, last = valid if self.quantised else free, valid
                if step < self.warm_up:
                    pull = hunt.gradients(at, partial(cross_entropy, classes), 0)[2][0]
                else:
                    results = [
                        hunt.gradients(at, partial(cross_entropy, [own]), side) for side, own in enumerate(classes)
                    ]
                    pull = np.mean([gradient[0] for _, _, gradient in results], axis=0)
                    is_checked = self.quantised and hunt.arena.has_own_gradients
                    if moved and hunt.splits(
                        np.stack([each[0] for each in results]) if is_checked else hunt.scores(valid)
                    ):
                        yield valid
            w = w - self.step * pull * box.slope(w)
