"""A count, order, index or sign may change where a tie or a threshold decides it, and only among the candidates."""

import copy

import pytest
import torch
from helpers import against, faults
from torch import nn

import samebits as sb
from samebits.comparison.criteria.judge import ReferenceJudge, Seen
from samebits.reference.model import Reference

nms = pytest.importorskip("torchvision.ops").nms


class Detector(nn.Module):
    def __init__(self, overlap=0.4):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 8, 5, 2, 2))
        self.register_buffer("centres", torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)) * 4)
        self.overlap = overlap

    def forward(self, image):
        raw = self.body(image.to(self.body[0].weight.dtype))[0].flatten(1).T.to(image.dtype)
        middle, half = self.centres + raw[:, :2], raw[:, 2:4].exp() * 5
        boxes, scores = torch.cat([middle - half, middle + half], 1), (raw[:, 4] * 4).sigmoid()
        keep = nms(boxes.float(), scores.float(), self.overlap)
        return boxes[keep], scores[keep], raw[keep, 5:].argmax(1)


def with_half_body(detector, dtype):
    twin = copy.deepcopy(detector)
    twin.body.to(dtype)
    return twin


def rule(model, values, outputs, dtype=torch.float32):
    judge = ReferenceJudge(Reference(sb.load_model(model).module, None, dtype, 0.0), 0)
    return judge.rule(sb.Call(values), [Seen("served", outputs, {})], None, range(len(values)))[0]


def best_of_ties(scores, k=5):
    return scores.clamp(0, 1).topk(k).indices


def last_of_ties(scores, k=5):
    return scores.shape[1] - 1 - scores.clamp(0, 1).flip(1).sort(descending=True, stable=True).indices[:, :k]


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_a_detector_in_half_precision_is_rounding(dtype, name):
    detector = Detector().eval()
    result = against(detector, list(torch.rand(2, 1, 3, 32, 32)), with_half_body(detector, dtype), dtype=name)
    assert result.verdict == "rounding", str(result)


DETECTOR_FAULTS = {
    "first dropped": lambda boxes, scores, classes: (boxes[1:], scores[1:], classes[1:]),
    "shifted": lambda boxes, scores, classes: (boxes + 0.5, scores, classes),
    "other scores": lambda boxes, scores, classes: (boxes, scores.roll(3), classes),
    "reversed": lambda *outputs: tuple(output.flip(0) for output in outputs),
    "repeated": lambda *outputs: tuple(torch.cat([output, output[-1:]]) for output in outputs),
    "classes off by one": lambda boxes, scores, classes: (boxes, scores, classes + 1),
    "one output shorter": lambda boxes, scores, classes: (boxes, scores[:-1], classes),
    "empty": lambda *outputs: tuple(output[:0] for output in outputs),
}


@pytest.mark.parametrize("spoil", DETECTOR_FAULTS.values(), ids=DETECTOR_FAULTS)
def test_a_spoiled_detector_is_a_fault_even_among_near_ties(spoil):
    detector = Detector().eval()
    twin = with_half_body(detector, torch.float16)
    result = against(detector, torch.rand(1, 3, 32, 32), lambda image: spoil(*twin(image)), dtype="f16")
    assert [side for side, _ in faults(result)] == ["served"]


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_another_overlap_threshold_is_a_fault(dtype):
    detector = Detector().eval()
    twin = copy.deepcopy(detector)
    twin.overlap = 0.45
    assert faults(against(detector, torch.rand(1, 3, 32, 32), twin, dtype=dtype))[0][0] == "served"


@pytest.mark.parametrize("count", [40, 1300])
def test_only_a_score_at_the_threshold_may_come_or_go(count):
    def above(values):
        scores = values[0] / 3
        return scores[scores > 0.7]

    values = torch.rand(1, count) * 3 + 1
    values[0, 20] = 2.1
    scores = values[0] / 3
    kept = scores > 0.7001
    at_threshold = torch.arange(count) == 20
    rulings = [
        rule(above, values, {"": scores[(scores > 0.7) & ~at_threshold | at_threshold & keep]})
        for keep in (False, True)
    ]
    assert [ruling.fault for ruling in rulings] == [None, None]
    assert sorted(ruling.stepped for ruling in rulings) == [[], [0]]
    assert (
        "lacks the model's item"
        in rule(above, values, {"": above(values)[above(values) != scores[kept][7]]}).fault.message
    )


@pytest.mark.parametrize("width", [12, 200, 5000])
def test_any_of_the_tied_best_may_be_chosen(width):
    scores = torch.randn(4, width) + (width < 20)
    assert against(best_of_ties, scores, last_of_ties).verdict == "rounding"


@pytest.mark.parametrize("width", [60, 2000])
@pytest.mark.parametrize(
    "spoil", [lambda best: best + 1, lambda best: best[:, [0, 1, 2, 3, 0]], lambda best: best.roll(1, 0)]
)
def test_what_is_not_among_the_tied_best_may_not(width, spoil):
    scores = torch.randn(6, width)
    assert faults(against(best_of_ties, scores, lambda x: spoil(best_of_ties(x)))) == [("served", "values")]


@pytest.mark.parametrize(("chosen", "passes"), [(1, True), (2, True), (0, False), (3, False), (77, False)])
@pytest.mark.parametrize("as_float", [False, True])
def test_a_tie_excuses_only_its_own_candidates(chosen, passes, as_float):
    table = torch.arange(100) * (1.37 if as_float else 1)
    scores = torch.tensor([[9.0, 1, 2, 3], [0, 5, 5, 1]])
    ruling = rule(lambda x: table[x.argmax(1)], scores, {"": table[[0, chosen]]})
    assert (ruling.fault is None, ruling.stepped) == (passes, [1] * (chosen == 2))


def test_a_float_may_not_sit_between_two_steps():
    values = torch.arange(1.0, 9).view(1, -1) * 0.7
    ruling = rule(lambda x: (x / 0.7).floor(), values, {"": torch.arange(1.0, 9).view(1, -1) - 0.5})
    assert ruling.fault.kind == "values"


def test_tied_indices_keep_their_own_payload():
    def best(scores):
        indices = best_of_ties(scores)
        return indices, scores.gather(1, indices)

    def served(scores, order):
        indices = last_of_ties(scores)
        return indices, scores.gather(1, indices)[:, order]

    scores = torch.randn(3, 50)
    assert against(best, scores, lambda x: served(x, [0, 1, 2, 3, 4])).verdict == "rounding"
    assert against(best, scores, lambda x: served(x, [1, 0, 2, 3, 4])).verdict == "fault"


def test_order_may_change_only_among_tied_items():
    scores = torch.tensor([[9.0, 7, 7, 5, 3, 1]])

    def passes(order):
        return rule(lambda x: x.topk(5).indices, scores, {"": torch.tensor([order])}).fault is None

    assert [passes(order) for order in ([0, 1, 2, 3, 4], [0, 2, 1, 3, 4], [0, 2, 1, 4, 3])] == [True, True, False]


def test_a_classifier_with_a_choice_takes_no_more_simulations(mlp, x):
    def classify(x):
        return (logits := mlp(x)), logits.argmax(1)

    with torch.no_grad():
        ruling = rule(classify, x, dict(zip("01", classify(x), strict=True)))
    assert (ruling.fault, ruling.stepped) == (None, [])
    assert ruling.envelope.runs <= 3


@pytest.mark.parametrize(
    ("spoil", "passes"),
    [
        (lambda axes: axes * torch.tensor([1, -1, -1, 1]), True),
        (lambda axes: axes * torch.tensor([[1], [-1], [1], [1]]), False),
        (torch.abs, False),
        (lambda axes: axes * 0.9, False),
        (lambda axes: axes.mT, False),
    ],
)
def test_an_eigenvector_may_change_its_sign_but_only_as_a_whole(spoil, passes):
    def axes(points):
        return torch.linalg.eigh(points.mT @ points).eigenvectors

    points = torch.randn(3, 20, 4)
    assert (rule(axes, points, {"": spoil(axes(points))}).fault is None) == passes


def test_an_unsorted_top_k_may_come_in_any_order_but_keeps_its_pairs():
    scores = torch.randn(3, 30)
    values, indices = scores.topk(6)

    def passes(values, indices):
        return rule(lambda x: tuple(x.topk(6, sorted=False)), scores, {"0": values, "1": indices}).fault is None

    assert passes(values, indices)
    assert passes(values.flip(1), indices.flip(1))
    assert not passes(values.flip(1), indices)
    assert not passes(*(output[:, 1:] for output in scores.topk(7)))
