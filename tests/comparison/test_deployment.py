"""A check is no kinder than the deployment, and no backend hides another's fault."""

import numpy as np
import pytest
import torch
from helpers import against, faults
from torch import nn

import samebits as sb
from samebits.comparison import sampling


@pytest.mark.parametrize("shared", [torch.empty(4, 5), np.empty((4, 5), np.float32)])
def test_an_output_that_the_next_call_overwrites(mlp, x, shared):
    def served(batch):
        torch.as_tensor(shared).copy_(mlp(batch))
        return shared

    result = against(mlp, list(x.split(4)), served)
    assert (faults(result), "next call overwrites" in str(result)) == ([("served", "side effect")], True)


def test_an_output_that_the_model_itself_overwrites_is_a_note(x):
    class Reuses(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("out", torch.zeros(4, 64))

        def forward(self, batch):
            return self.out.copy_(batch * 2)

    result = sb.compare(Reuses(), list(x.split(4)), ["eager", "eager"])
    assert (result.ok, "model's next call overwrites" in str(result)) == (True, True)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_noisy_backend_does_not_crowd_out_a_rare_fault(mlp, monkeypatch, order):
    monkeypatch.setattr(sampling, "FREE_WORK", 0)
    x = torch.randn(400, 64)
    rare = sb.Backend.from_callable(lambda rows: mlp(rows) * (1 + 1e-3 * (rows[:, :1] == x[333, 0])), "rare")
    on = ["eager", rare, "eager:dtype=bf16"]
    result = sb.compare(mlp, list(x.split(50)), [on[place] for place in order])
    assert [(fault.side, fault.sample) for fault in result.faults] == [("rare", 333)]


def test_a_file_may_lack_an_output_but_not_the_answer(mlp, x, tmp_path):
    def model(rows):
        return {"hidden": mlp[0](rows), "logits": mlp(rows)}

    def compared(part, name):
        torch.onnx.export(part, (x,), file := tmp_path / f"{name}.onnx", output_names=[name], verbose=False)
        return sb.compare(model, x, ["eager", f"onnxruntime:file={file}"])

    result = compared(mlp, "logits")
    assert (result.ok, result.answer, "hidden" in str(result)) == (True, "argmax", True)
    assert [kind for _, kind in faults(compared(mlp[0], "hidden"))] == ["shape"]


def test_a_renamed_output_is_still_compared(mlp, x, tmp_path):
    class Heads(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.mlp, self.gain = mlp, gain

        def forward(self, rows):
            return {"price": self.mlp(rows), "demand": self.mlp(rows)[:, :2] * self.gain}

    torch.onnx.export(
        Heads(2).eval(), (x,), file := tmp_path / "a.onnx", output_names=["price", "other"], verbose=False
    )
    assert [sb.compare(Heads(gain), x, ["eager", f"onnxruntime:file={file}"]).ok for gain in (2, 1)] == [True, False]
    assert "'dog' of served was taken for 'cat'" in str(against(lambda x: {"cat": x * 2}, x, lambda x: {"dog": x * 2}))


def test_a_count_that_hangs_on_a_threshold_is_a_changed_answer():
    def kept(scores, threshold=0.3):
        scores = scores * 1.1 / 1.1
        return scores[scores > threshold]

    result = against(kept, torch.tensor([0.1, 0.3, 0.9]), lambda scores: kept(scores, 0.2999999))
    assert (result.verdict, result.flips, result.ok) == ("rounding", [0], False)


def test_an_audit_does_not_clear_what_an_inconclusive_step_left(mlp):
    result = sb.audit(mlp, torch.randn(2, 64), ["eager", "eager"], budget=1)
    assert (result.verdict, result.inconclusive) == ("identical", ["the scan"])
    assert "the scan cleared nothing" in result.next_step


@pytest.mark.parametrize("wrong", [lambda y: y + 0.004, lambda y: y * 1.012])
def test_a_systematic_error_gets_the_samples_that_it_needs_in_a_large_job(mlp, monkeypatch, wrong):
    monkeypatch.setattr(sampling, "FREE_WORK", 0)
    model, calls = mlp.bfloat16(), list(torch.randn(16, 4, 64).bfloat16())
    assert "systematic" in str(against(model, calls, lambda rows: wrong(model(rows).float()).bfloat16()))
