"""Simulated backends give every legal outcome of a tie or a free order, and no other."""

import pytest
import torch
from torchvision.ops import nms

import samebits as sb
from samebits.reference.model import Reference

BOXES = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 12, 12]])


@pytest.mark.parametrize(
    ("model", "values", "legal"),
    [
        (lambda x: x.argmax()[None], [0.0, 0.0, -1.0, 0.0], {(0,), (1,), (3,)}),
        (lambda x: x.topk(2).indices, [-torch.inf, 1.0, -torch.inf], {(1, 0), (1, 2)}),
        (lambda x: x.topk(2).values, [-torch.inf, 1.0, -torch.inf], {(1, -torch.inf)}),
        (lambda x: x.topk(2, sorted=False).indices, [3.0, 1.0, 2.0], {(0, 2), (2, 0)}),
        (lambda x: x.argsort(), [5, 2, 5], {(1, 0, 2), (1, 2, 0)}),
        (lambda x: x.argsort(stable=True), [5, 2, 5], {(1, 0, 2)}),
        (lambda x: x.sort().values, [2**60 + 1, 2**60], {(2**60, 2**60 + 1)}),
        (lambda x: x.mode().indices[None], [7.0, 1.0, 7.0], {(0,), (2,)}),
        (lambda x: torch.cat(x.unique(sorted=False, return_counts=True)), [4, 3, 4], {(3, 4, 1, 2), (4, 3, 2, 1)}),
        (lambda x: nms(BOXES, x, 0.5), [0.5, 0.5, 0.1], {(0, 2), (1, 2)}),
        (lambda x: nms(BOXES, x, 0.75), [0.9, 0.5, 0.1], {(0, 2), (0, 1, 2)}),
    ],
)
def test_plain_runs_give_exactly_the_legal_outcomes(model, values, legal):
    reference, call = Reference(sb.load_model(model).module, None, torch.float32, 0), sb.Call(torch.tensor(values))
    assert {tuple(reference.simulate(call, seed)[""].tolist()) for seed in range(40)} == legal
