"""The paper's first baseline: bisect the line to a sample of another class."""

from collections.abc import Iterator

from samebits.chimeras.domain import Point
from samebits.chimeras.target import SampleSearch

_HALVINGS = 48


def binary_search(hunt: SampleSearch) -> Iterator[Point]:
    near, far = hunt.space.start, None
    own = hunt.scores(near, [0]).argmax()
    for other in map(hunt.space.locate, hunt.others()):
        if (answer := hunt.scores(other, [0]).argmax()) != own:
            far = other
            if answer in hunt.classes:
                break
    if far is None:
        return
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        scores = hunt.scores(valid := hunt.space.quantise(middle))
        if hunt.splits(scores):
            yield valid
        near, far = (middle, far) if scores[0].argmax() == own else (near, middle)
