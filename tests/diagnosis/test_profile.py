import copy

import pytest
import torch
from planted import buried, rows
from torch import nn

import samebits as sb
from samebits.diagnosis.measuring import activation_patching, divergence_profile


class MLP(nn.Linear):
    pass


class Attention(nn.Linear):
    pass


@pytest.fixture
def shifted():
    """Identity layers, then one that doubles. The served copy adds 3/1024 in the first and 1/1024 in the second."""
    model = nn.Sequential(MLP(8, 8), Attention(8, 8), nn.Linear(8, 8)).eval()
    for layer, gain in zip(model, (1, 1, 2), strict=True):
        layer.weight.data, layer.bias.data = gain * torch.eye(8), torch.zeros(8)
    served = copy.deepcopy(model)
    served[0].bias.data[5], served[1].bias.data[5] = 3 / 1024, 1 / 1024
    return model, torch.arange(16.0).reshape(2, 8), ["eager", sb.Backend.from_callable(served)]


def test_a_layer_inherits_what_earlier_ones_add(shifted):
    profile = divergence_profile(*shifted)
    seen = [(each.name, each.inherited * 1024, each.added * 1024, each.total * 1024) for each in profile.layers]
    assert (seen, profile.difference * 1024) == ([("0", 0, 3, 3), ("1", 3, 1, 4), ("2", 8, 0, 8)], 8)
    assert profile.layers[1].added_by_dimension == [0, 0, 0, 0, 0, 1 / 1024, 0, 0]
    assert profile.layers[1].inherited_by_dimension == [0, 0, 0, 0, 0, 3 / 1024, 0, 0]


def test_shares_follow_each_layers_effect_on_the_output(shifted):
    found = activation_patching(*shifted)
    expected = {"feed-forward": 0.75, "attention": 0.25, "other": 0}
    assert {each.kind: each.own for each in found.kinds} == pytest.approx(expected, abs=1e-3)
    assert {each.kind: each.total for each in found.kinds} == pytest.approx(expected, abs=1e-3)
    assert found.unexplained == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("hidden", [lambda x: x.detach(), lambda x: x + (2 * x).detach() - (2 * x)])
def test_shares_do_not_trust_gradients_that_lie(hidden):
    class Hiding(nn.Module):
        def forward(self, x):
            return hidden(x)

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Hiding(), nn.Linear(8, 8)).eval()
    served = copy.deepcopy(model)
    served[0].bias.data += 0.01
    found = activation_patching(model, torch.randn(4, 8), ["eager", sb.Backend.from_callable(served, "served")])
    assert found.layers[0].own == pytest.approx(1, abs=0.01)


def test_a_last_layer_that_feeds_another_output_costs_no_pass_for_each_layer():
    passes = []

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.pooler = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))), nn.Tanh()

        def forward(self, x):
            passes.append(1)
            return (hidden := self.body(x)), self.pooler(hidden)

    model = Pooled().eval()
    for layer in model.body:
        nn.init.orthogonal_(layer.weight)
    for layer in (served := copy.deepcopy(model)).body:
        layer.bias.data += 0.01
    found = activation_patching(model, torch.randn(4, 8), ["eager", sb.Backend.from_callable(served, "served")])
    assert (found.layers[-1].own, found.unexplained) == (0, pytest.approx(0, abs=1e-3))
    assert len(passes) < 20


def test_what_no_chosen_layer_adds_is_unexplained(shifted):
    assert activation_patching(*shifted, layers=["1", "2"]).unexplained == pytest.approx(0.75, abs=1e-3)


def test_rounding_is_explained_where_the_layers_are_the_whole_model():
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 300)).eval()
    found = sb.locate(model, torch.randn(16, 300), ["eager", "eager:dtype=f64"])
    assert (found.verdict, found.module in ("0", "2"), found.confirmed) == ("rounding", True, False)
    assert found.patching.unexplained == pytest.approx(0, abs=0.02)


def test_dimensions_of_an_image_are_its_channels_and_a_later_write_does_not_count():
    model = nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(inplace=True)).eval()
    served = copy.deepcopy(model)
    served[0].bias.data[4] -= 100
    first, _ = divergence_profile(model, torch.rand(1, 3, 7, 7), ["eager", sb.Backend.from_callable(served)]).layers
    assert first.added_by_dimension == pytest.approx([0, 0, 0, 0, 100], abs=1e-4)


def test_layers_are_chosen_by_pattern():
    profile = divergence_profile(buried(depth=2), rows(), ["eager", "eager"], layers=["*.linear"])
    assert [each.name for each in profile.layers] == ["0.linear", "1.linear"]
    with pytest.raises(sb.UsageError, match="No module that runs matches"):
        divergence_profile(buried(), rows(), ["eager", "eager"], layers=["nothing"])
    with pytest.raises(sb.UsageError, match="one call"):
        divergence_profile(buried(), [rows(), rows()], ["eager", "eager"])
