from dataclasses import dataclass

import pytest
import torch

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
    assert list(found) == ["a.0", "b.scores", "b.count", "c", "d.keys"]
    again = trees.rebuild(tree, [each + 1 for each in found.values()])
    assert (again["a"][1], again["b"].count, again["c"], again["d"].keys.tolist()) == (None, 5, "zft", [2, 2, 2])
    assert tree["d"].keys.tolist() == [1, 1, 1]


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
