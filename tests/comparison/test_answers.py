import functools
import random

import numpy as np
import pytest
import torch
from helpers import against
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samebits as sb
from samebits.models.text import Text, TokenNumbers
from samebits.tasks.driving import Batch
from samebits.tasks.generation import Generation

ABOVE = float(np.nextafter(np.float32(1), np.float32(2)))
SCORES = torch.tensor([[3.0, 2, 0], [1, ABOVE, 0], [3, 1, ABOVE], [0, 0.5, 9]])


def nudged(x):
    """One ULP of difference, which swaps the two scores that are nearly equal."""
    return torch.where(x == 1, ABOVE, torch.where(x == ABOVE, 1, x))


def scaled(x):
    return x * 1.1 / 1.1


@pytest.mark.parametrize(
    ("answer", "flips"),
    [("auto", [1]), ("topk:2", [2]), ("threshold:1", [1, 2]), (None, []), (lambda y: y.argmin(1), [2])],
)
def test_changed_answers_are_findings_under_rounding(answer, flips):
    result = against(scaled, SCORES, nudged, answer=answer)
    assert (result.verdict, result.flips, result.ok) == ("rounding", flips, not flips)


def test_rates_distances_and_accuracy_over_several_calls():
    calls = [sb.Call((SCORES,), labels=torch.tensor([0, 1, 0, 0]))] * 2
    (pair,) = against(scaled, calls, nudged).pairs
    assert (pair.flips, pair.flip_rate.total, pair.at_risk.count) == ([1, 5], 8, 2)
    assert (pair.first.accuracy.count, pair.second.accuracy.count) == (6, 4)
    assert (pair.distances.max_ulps, pair.first.repeatable) == (1, True)


def test_changed_nearest_neighbours():
    vectors = torch.tensor([[1.0, 0], [1, 0.1], [0, 1], [0.1, 1]])
    result = against(scaled, vectors, lambda x: x[[0, 2, 1, 3]], answer="neighbours", dtype="int8")
    assert result.flips == [0, 1, 2, 3]


def test_other_outputs_have_no_answer(x):
    assert sb.compare(lambda x: (x, x), x, ["eager", "eager"]).answer is None


def test_a_data_loader_gives_labels_and_the_limit_holds(classifier, images):
    labels = classifier(images / 255).argmax(1)
    result = sb.compare(classifier, DataLoader(TensorDataset(images / 255, labels), 16), ["mkl", "openblas"], limit=40)
    assert (result.samples, result.sides[1].accuracy.count) == (40, 40)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), lambda m: m.forward, functools.partial])
def test_nothing_of_the_callers_changes(x, wrap):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 8), nn.BatchNorm1d(8))

    def state():
        tensors = [x, torch.get_rng_state(), *model.state_dict().values()]
        flags = torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.mkldnn.enabled, model.training
        return [each.tolist() for each in tensors], flags, random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    assert sb.compare(wrap(model), x, ["eager:threads=1", "openblas", "eager:dtype=f64"]).ok
    assert state() == before


@pytest.mark.parametrize("answer", ["top5", "topk:0", "threshold:nan", "argmax:1"])
def test_an_unknown_answer_is_refused(answer, mlp, x):
    with pytest.raises(sb.UsageError, match="is not an answer"):
        sb.compare(mlp, x, ["eager", "eager"], answer=answer)


@pytest.mark.parametrize(
    ("inputs", "message"), [(torch.ones(2, 3), "cannot run on"), ([], "no calls"), (3, "cannot be")]
)
def test_bad_inputs_are_no_backends_fault(mlp, inputs, message):
    with pytest.raises(sb.UsageError, match=message):
        sb.compare(mlp, inputs, ["onnxruntime", "eager"])


def test_float64_logits_are_not_narrowed_into_a_tie():
    logits = torch.tensor([[[1, 1 + 1e-12]]], dtype=torch.float64)
    batch = Batch(sb.Call((), {"tokens": torch.tensor([[1]])}), [0], text=Text("causal", TokenNumbers(), 1, ()))
    assert Generation().compare({"": logits}, {"": logits.flip(2)}, batch).changed.tolist() == [True]


def test_two_samples_have_no_neighbour_that_could_change(mlp, x):
    assert sb.compare(mlp, x[:2], ["eager", "openblas"], answer="neighbours").pairs[0].flip_rate is None
