from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import against
from PIL import Image

import samebits as sb
from samebits import trees


@dataclass(frozen=True)
class Boxes:
    scores: torch.Tensor
    count: int


class Cache:
    def __init__(self, keys):
        self.keys, self.length = keys, 3


def test_leaves_and_rebuild_are_inverses():
    tree = {"a": [torch.ones(2), None], "b": Boxes(torch.zeros(1), 4), "c": "yes", "d": Cache(torch.ones(3))}
    found = trees.leaves(tree)
    assert list(found) == ["a.0", "b.scores", "b.count", "c", "d.keys", "d.length"]
    again = trees.rebuild(tree, [each + 1 for each in found.values()])
    assert (again["a"][1], again["b"].count, again["c"], again["d"].keys.tolist()) == (None, 5, "zft", [2, 2, 2])
    assert tree["d"].keys.tolist() == [1, 1, 1]


class Slotted:
    __slots__ = ("boxes", "unset")

    def __init__(self, boxes):
        self.boxes = boxes


@pytest.mark.parametrize(
    "wrap",
    [
        lambda values: SimpleNamespace(boxes=values.numpy()),
        lambda values: SimpleNamespace(inner=SimpleNamespace(best=float(values.max()))),
        lambda values: SimpleNamespace(label=str(int(values.argmax()))),
        lambda values: Slotted(values),
        lambda values: deque([values]),
        lambda values: values.relu().to_sparse(),
        lambda values: {int(values.argmax())},
        lambda values: bytes([int(values.argmax())]),
        lambda values: np.array(["yes" if value > 0 else "no" for value in values.flatten()]),
        lambda values: Image.fromarray((values > 0).numpy()),
    ],
)
def test_no_part_of_an_output_is_passed_over(wrap):
    x = torch.randn(4, 5)
    assert against(lambda x: (x * 2, wrap(x)), x, lambda x: (x * 2, wrap(x))).verdict == "identical"
    assert against(lambda x: (x * 2, wrap(x)), x, lambda x: (x * 2, wrap(-x))).verdict == "fault"


def test_an_output_that_cannot_be_read_is_refused_by_name():
    with pytest.raises(sb.UsageError, match="output rows is a generator"):
        sb.compare(lambda x: {"sum": x.sum(), "rows": (row for row in x)}, torch.ones(2), ["eager", "eager"])


@pytest.mark.parametrize(
    ("found", "wanted", "sources"),
    [
        ("b a", "a b", "a b"),
        ("0 1", "a b", "0 1"),
        ("b a other", "a b c", "a b other"),
        ("head.b head.a", "a b", "head.a head.b"),
        ("b", "a b", "b"),
    ],
)
def test_outputs_are_matched_by_name_before_order(found, wanted, sources):
    assert list(trees.align({path: path for path in found.split()}, wanted.split()).values()) == sources.split()


def test_copies_keep_strides_and_overlaps():
    base = torch.arange(24.0).view(4, 6)
    first, second = trees.copy_tensors([base[1:, ::2], base.T[:, 1:]])
    assert (first.stride(), second.stride()) == ((6, 2), (1, 6))
    first[0, 0] = -1
    assert (second[0, 0], base[1, 0]) == (-1, 6)


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(sb.UsageError, match="nest"):
        trees.leaves(cycle)
