import copy

import pytest
import torch
from torch import nn

import samebits as sb

ON = ["eager", "eager:dtype=f16"]


class SquareNorm(nn.Module):
    def forward(self, x):
        return x * x.pow(2).mean(-1, keepdim=True).rsqrt()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Squaring(nn.Module):
    """Overflows in its own code, between two layers."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = scaled(1e3), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.first(x).square())


def scaled(gain):
    layer = nn.Linear(8, 8)
    layer.weight.data *= gain
    return layer


def square_in_a_norm():
    return nn.Sequential(scaled(2e3), SquareNorm(), nn.Linear(8, 8), SquareNorm(), nn.Linear(8, 3)), ["1"], 1


def residual_stream():
    model = nn.Sequential(Residual(), Residual(), nn.LayerNorm(8), nn.Linear(8, 3))
    model[1].up.weight.data *= 1e2
    model[1].down.weight.data *= 1e4
    return model, ["1.down", "2"], 1


def large_weight():
    return nn.Sequential(nn.Linear(8, 8), scaled(1e6), nn.LayerNorm(8), nn.Linear(8, 3)), ["1", "2"], 1


def large_input():
    return nn.Sequential(scaled(1e-5), nn.Tanh(), nn.Linear(8, 3)), ["0"], 1e5


def between_layers():
    return Squaring(), ["first", "norm"], 1


@pytest.mark.parametrize("build", [square_in_a_norm, residual_stream, large_weight, large_input, between_layers])
def test_the_fewest_layers_are_kept_and_the_code_runs_as_it_is(build):
    torch.manual_seed(0)
    model, expected, size = build()
    x = size * torch.randn(6, 8)
    found = sb.locate(model.eval(), x, ON)
    assert found.verdict == "fault"
    assert (sorted(found.kept.layers), found.kept.met) == (expected, True), str(found)
    assert "def to_float16" in str(found) and found.to_dict()["kept"]["layers"] == found.kept.layers
    exec(found.kept.lines, scope := {})
    half = scope["to_float16"](copy.deepcopy(model))
    torch.testing.assert_close(half(x).float(), model(x), atol=0.02, rtol=0.02)


def test_a_layer_that_overflows_only_on_a_later_call_is_kept_too():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = SquareNorm(), SquareNorm()

        def forward(self, x):
            return self.left(x[:, :4]) + self.right(x[:, 4:])

    torch.manual_seed(0)
    gains = torch.tensor([[1e3] * 4 + [1] * 4, [1] * 4 + [1e3] * 4])
    found = sb.locate(Two().eval(), (sb.Call(torch.randn(2, 8) * gain) for gain in gains), ON)
    assert (sorted(found.kept.layers), found.kept.met, found.kept.samples) == (["left", "right"], True, 4)


def test_a_model_without_layers_to_keep_says_so():
    found = sb.locate(SquareNorm().eval(), 1e3 * torch.ones(2, 8), ON)
    assert found.kept is None and any("no set of layers" in reason for reason in found.skipped)


def test_another_fault_in_float16_gets_no_such_advice():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).eval()
    served = copy.deepcopy(model).half()
    served[1].bias.data += 1
    served.register_forward_pre_hook(lambda _, args: args[0].half())
    found = sb.locate(model, torch.randn(4, 8), ["eager", sb.Backend.from_callable(served, dtype="f16")])
    assert (found.verdict, found.kept) == ("fault", None)
