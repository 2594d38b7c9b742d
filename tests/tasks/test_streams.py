import copy

import numpy as np
import pytest
import torch
from helpers import against, faults
from torch import nn

import samebits as sb
from samebits.tasks import streams

ON = ["eager", "openblas"]


class Echo(nn.Module):
    """Adds what it made `delay` calls ago."""

    def __init__(self, kept_as="attribute", delay=1, reads=True):
        super().__init__()
        self.layer, self.reads = nn.Linear(32, 32), reads
        if kept_as == "buffer":
            self.register_buffer("past", torch.zeros(delay, 1, 32))
        else:
            self.past = torch.zeros(delay, 1, 32) if kept_as == "attribute" else None

    def forward(self, x):
        past = torch.zeros(1, 1, 32) if self.past is None else self.past
        y = self.layer(x + past[0] * self.reads).tanh()
        self.past = torch.cat([past[1:], y[None]])
        return y


@pytest.fixture
def chunks():
    return list(torch.randn(6, 1, 32))


@pytest.mark.parametrize(("kept_as", "delay"), [("attribute", 1), ("buffer", 1), ("none", 1), ("buffer", 3)])
def test_state_is_carried_on_every_side(chunks, kept_as, delay):
    model = Echo(kept_as, delay).eval()
    twin, forgetful, before = copy.deepcopy(model), copy.deepcopy(model), copy.deepcopy(model.past)
    forgetful.reads = False
    result = sb.compare(model, chunks, ["eager", "openblas", sb.Backend.from_callable(lambda x: twin(x))])
    assert (result.ok, result.samples, result.pairs[1].verdict) == (True, 6, "identical")
    wrong = against(model, chunks, lambda x: forgetful(x))
    assert (faults(wrong), wrong.faults[0].sample >= delay) == ([("served", "values")], True)
    assert model.past is None or torch.equal(model.past, before)


def test_an_export_that_froze_the_state_is_a_fault(chunks):
    assert faults(sb.compare(Echo().eval(), chunks, ["eager", "onnxruntime"])) == [("onnxruntime", "values")]


def test_each_sample_of_a_file_is_one_call(chunks, tmp_path):
    np.save(tmp_path / "chunks.npy", torch.cat(chunks))
    assert "The 6 calls ran in order" in str(sb.compare(Echo().eval(), tmp_path / "chunks.npy", ON))


def test_a_stream_is_recorded(chunks, tmp_path):
    model, recorded = Echo("buffer").eval(), f"recorded:file={tmp_path / 'run'}"
    sb.record(model, chunks, "eager", tmp_path / "run")
    for given, inputs, other in ((model, chunks, "eager"), (model, None, "eager"), (None, None, recorded)):
        result = sb.compare(given, inputs, [recorded, other])
        assert (result.verdict, result.samples) == ("identical", 6)
    assert sb.compare(model, tmp_path / "run", ON).samples == 6


@pytest.mark.parametrize("answer", ["stream:1=hx", "stream:1=1", sb.Stream({"1": 1}, answer="none")])
def test_a_returned_state_is_fed_back(chunks, answer):
    model = nn.GRU(32, 8).eval()
    assert sb.compare(model, chunks, ON, answer=answer).ok
    assert sb.compare(model, chunks, ["eager", sb.Backend.from_callable(lambda x, hx=None: model(x))]).ok
    assert against(model, chunks, lambda x, hx=None: model(x), answer=answer).verdict == "fault"


def test_an_unknown_output_cannot_be_fed_back(chunks):
    with pytest.raises(sb.UsageError, match="no output 'state' to feed back: choose from 0, 1"):
        sb.compare(nn.GRU(32, 8).eval(), chunks, ON, answer="stream:state=hx")


def test_what_is_only_written_or_filled_once_makes_no_stream(chunks):
    class Remembers(nn.Linear):
        table = None

        def forward(self, x):
            self.table = torch.arange(32.0) if self.table is None else self.table
            self.latest = super().forward(x + self.table)
            return self.latest * 1

    result = sb.compare(Remembers(32, 4).eval(), chunks, ON)
    assert (result.ok, "stream" in str(result)) == (True, False)


def test_a_stream_cannot_be_regrouped_or_endless(chunks, monkeypatch):
    with pytest.raises(sb.UsageError, match="drop batch=2"):
        sb.compare(Echo().eval(), chunks, ["eager", "eager:batch=2"])
    monkeypatch.setattr(streams, "MOST_BYTES", 4 * 128)
    with pytest.raises(sb.UsageError, match=r"\(--limit\) to 4"):
        sb.compare(Echo().eval(), chunks, ON)


class Peak(nn.Module):
    def __init__(self, always):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))
        self.always = always

    def forward(self, x):
        if self.always or x.max() > self.peak:
            self.peak.copy_(self.peak.maximum(x.max()))
        return x - self.peak


@pytest.mark.parametrize(("always", "verdicts"), [(True, ["identical", "fault"]), (False, ["inconclusive"] * 2)])
def test_a_stream_that_starts_with_silence(chunks, always, verdicts):
    calls, model = [torch.zeros(1, 32)] * 3 + chunks, Peak(always)
    itself, forgetful = (
        against(model, calls, lambda x: model(x)),
        against(Peak(always), calls, lambda x: Peak(always)(x)),
    )
    assert [itself.verdict, forgetful.verdict] == verdicts


def test_a_counter_that_matters_only_later(chunks):
    class Warming(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (self.calls > 3)

    assert sb.compare(Warming(), chunks, ["eager", "eager"]).verdict == "identical"
    assert against(Warming(), chunks, lambda x: x * 0).verdict == "fault"
