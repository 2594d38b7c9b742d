"""nn.TransformerEncoder's fast path gives zeros at padded positions, and its other paths do not."""

import pytest
import torch
from helpers import against, faults
from torch import nn

import samebits as sb

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


class Pooled(nn.Module):
    def __init__(self, masked=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder, self.masked = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16)), masked
        self.eval()

    def forward(self, x, padding):
        states = self.encoder(x, src_key_padding_mask=padding)
        return (states.masked_fill(padding[..., None], 0) if self.masked else states).mean(1)


@pytest.fixture
def call():
    return torch.randn(3, 5, 16), torch.arange(5) >= torch.tensor([[5], [3], [2]])


@pytest.mark.parametrize("other", ["eager:batch=1", "eager:dtype=f64"])
def test_backends_that_both_give_zeros_pass(call, other):
    assert sb.compare(Pooled(), call, ["eager", other]).ok


def test_a_model_that_masks_them_passes_on_both_paths(call):
    assert sb.compare(Pooled(masked=True), call, ["eager", "eager:fastpath=off"]).ok


@pytest.mark.parametrize("others", [["eager:fastpath=off"], ["eager", "eager:fastpath=off,dtype=f64"]])
def test_backends_that_differ_there_do_not_pass(call, others):
    result = sb.compare(Pooled(), call, ["eager", *others])
    assert (result.pairs[-1].verdict, "enable_nested_tensor=False" in str(result)) == ("fault", True)


def test_the_zeros_hide_no_other_fault(call):
    model = Pooled()
    assert ("served", "values") in faults(against(model, call, lambda *call: model(*call) * 1.001))


def test_a_recording_of_the_fast_path_passes(call, tmp_path):
    model = Pooled()
    assert sb.record(model, call, "eager", tmp_path / "a.run").verdict == "rounding"
    assert sb.compare(model, None, [f"recorded:file={tmp_path / 'a.run'}", "eager"]).ok
