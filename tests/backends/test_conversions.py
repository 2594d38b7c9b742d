"""A conversion serves every shape that it accepts, as it would in a deployment."""

import pytest
import torch
from helpers import faults, needs_torchscript
from torch import nn

import samebits as sb
from samebits.backends.openvino import can_trace
from samebits.models.copying import weights_digest

OPENVINO, TORCHSCRIPT = "openvino:dtype=f32", "onnxruntime:exporter=torchscript"
TRACERS = [pytest.param(OPENVINO, marks=needs_torchscript), TORCHSCRIPT]


def mean_by_hand(x):
    return x.sum(1) / int(x.shape[1])


def sequences(*lengths):
    return [torch.randn(2, length, 3) for length in lengths]


@pytest.mark.parametrize("backend", [*TRACERS, "onnxruntime"])
@pytest.mark.parametrize("lengths", [(4, 6), (6, 4)])
def test_a_size_that_a_conversion_froze_is_a_fault(backend, lengths):
    assert faults(sb.compare(mean_by_hand, sequences(*lengths), ["eager", backend])) == [(backend, "values")]


def test_a_size_that_an_export_declares_fixed_is_exported_again():
    assert sb.compare(lambda x: x * float(x.shape[1]), sequences(4, 6), ["eager", f"{OPENVINO},via=export"]).ok


@pytest.mark.parametrize("backend", ["onnxruntime", OPENVINO])
def test_a_branch_on_the_size_that_the_graph_lost_is_a_fault(backend):
    def model(x):
        return x.sin() if x.shape[1] > 4 else x.cos()

    assert faults(sb.compare(model, sequences(8, 3), ["eager", backend])) == [(backend, "values")]


@pytest.mark.parametrize("backend", [OPENVINO, TORCHSCRIPT, f"{OPENVINO},via=export"])
def test_a_healthy_model_is_converted_at_most_twice(backend):
    result = sb.compare(nn.Linear(3, 2), sequences(4, 6, 1, 9), ["eager", backend])
    evidence, graphs = result.sides[1].evidence, 1 if backend == OPENVINO and can_trace() else 2
    assert (result.ok, evidence.work.endswith(f" {graphs} exported graphs"), evidence.notes) == (True, True, [])


@pytest.mark.parametrize("backend", TRACERS)
def test_a_conversion_that_raises_on_another_shape_is_made_again_with_a_note(backend):
    result = sb.compare(lambda x: x.reshape(2, int(x.shape[1]) * 3).sin(), sequences(4, 6), ["eager", backend])
    assert result.ok
    assert "fails on float32 (2, 6, 3)" in result.sides[1].evidence.notes[0]


@needs_torchscript
def test_a_trace_of_one_token_does_not_serve_longer_texts():
    def model(tokens):
        return tokens.float().cumsum(1) if tokens.shape[1] > 1 else tokens.float()

    assert sb.compare(model, [torch.randint(9, (2, length)) for length in (1, 3, 5)], ["eager", OPENVINO]).ok


@needs_torchscript
def test_open_axes_that_never_varied_are_said_to_be_untested():
    (note,) = sb.compare(mean_by_hand, sequences(4, 4), ["eager", OPENVINO]).sides[1].evidence.notes
    assert ("untested" in note, "4 on axis 1" in note) == (True, True)


def test_openvino_converts_where_pytorch_cannot_trace(monkeypatch):
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    assert sb.compare(
        lambda x: x.reshape(len(x), -1).sin(), [torch.randn(n, 4, 3) for n in (4, 2)], ["eager", OPENVINO]
    ).ok


@pytest.mark.parametrize("backend", ["onnxruntime", TORCHSCRIPT, OPENVINO])
def test_converting_leaves_the_runners_module_as_it_was(backend):
    model = nn.Sequential(nn.Conv1d(4, 2, 1), nn.BatchNorm1d(2)).eval()
    model[1].running_var.fill_(3)
    before, parsed = weights_digest(model), sb.Backend.parse(backend)
    with torch.no_grad():
        output = parsed.runner(model, parsed.options, torch.float32).forward(sb.Call(x := sequences(4)[0]))
        torch.testing.assert_close(output, model(x))
    assert weights_digest(model) == before


def test_locate_says_that_a_fresh_conversion_is_sound():
    found = sb.locate(mean_by_hand, sequences(4, 6), ["eager", TORCHSCRIPT])
    assert "a conversion made from that call is sound" in found.skipped[0]
