import json
from pathlib import Path

import jsonschema
import pytest
import torch
from helpers import needs
from torch import nn

import samebits as sb

ON = ["eager", "openblas"]
SCHEMA = json.loads((Path(sb.__file__).parent / "reports/report.schema.json").read_text())


@pytest.fixture(scope="module")
def hardened(classifier, images):
    return sb.harden(classifier, images[:32], ON, budget=0.3, search_samples=4)


def test_sound_defences_leave_nothing_and_the_others_fall_to_a_new_search(hardened):
    trials = {each.defence: each for each in hardened.trials}
    assert hardened.undefended.attacked.count and not any(each.problem for each in hardened.trials)
    for name in ("guard", "exact", "supervisor"):
        assert trials[name].holds and trials[name].survivors.total and trials[name].attacked.total
    for name in ("embedding-noise", "fine-tuning"):
        assert trials[name].attacked.count and not trials[name].survivors.count
    assert hardened.recommended.proof and not hardened.findings and not trials["precision"].holds


def test_the_lines_to_paste_run(hardened, classifier, images):
    for trial in (each for each in hardened.trials if each.defence not in ("batch-size", "precision")):
        scope = {"sb": sb, "torch": torch, "model": classifier, "inputs": images[:8] / 255, "secret": b"key"}
        exec(trial.lines, scope)
        assert torch.equal(scope["served"](images[:8] / 255).argmax(1), classifier(images[:8] / 255).argmax(1))


def test_it_is_reported(hardened, tmp_path):
    jsonschema.validate(hardened.to_dict(), SCHEMA)
    sb.write_html(hardened, tmp_path / "report.html")
    assert "<h2>Defences</h2>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("backend", [needs("onnxruntime")])
def test_an_exported_backend_is_hardened_too(mlp, x, backend):
    result = sb.harden(mlp, x, ["eager", backend], defences=["guard", "exact"], budget=0.1, search_samples=1)
    assert [each.holds for each in result.trials] == [True, True]


def test_a_backend_that_did_not_run_clears_nothing():
    result = sb.harden(nn.Tanh(), torch.randn(4, 3), ON)
    assert result.verdict == "inconclusive" and "received no call" in result.summary


def test_an_operator_that_exact_lacks_is_named_and_the_supervisor_remains(mlp, x):
    result = sb.harden(lambda x: mlp(x).atan(), x, ON, defences=["exact", "guard", "supervisor"], budget=0.2)
    assert all("operator atan" in each.problem for each in result.trials[:2])
    assert result.recommended.defence == "supervisor"


def test_a_model_without_an_answer_is_judged_by_its_bits(mlp, x):
    result = sb.harden(mlp, x, ON, answer=None, defences=["guard", "exact"])
    assert result.recommended.defence == "exact" and result.recommended.same_bits and not result.undefended.same_bits


def test_an_audit_scans_and_ends_with_a_tested_defence(classifier, images):
    result = sb.audit(classifier, images[:64], ON, search_samples=2)
    assert not result.scan.suspicious and not result.scan.verdict and "sb.guard(model, inputs" in str(result)
    assert result.hardening.recommended.survivors.total == len(result.chimeras) == 2
    jsonschema.validate(result.to_dict(), SCHEMA)


def test_weights_that_put_a_sample_on_the_boundary_fail_an_audit_and_a_scan(mlp):
    x = torch.randn(200, 64)
    best = mlp(x)[17].topk(2)
    mlp[2].bias.data[best.indices[1]] -= best.values.diff()[0].detach() + 2e-7
    assert "suspicious" in sb.audit(mlp, x, ON, budget=0).findings
    assert sb.scan(mlp, x, ON).signals[0].samples == [17]


def test_ties_between_dead_outputs_are_not_suspicious(mlp):
    model = nn.Sequential(mlp, nn.Hardtanh(-1, 0.2)).eval()
    assert not sb.scan(model, torch.randn(200, 64), ON).suspicious


def test_the_lines_for_a_callable_backend_run(mlp, x):
    on = ["eager", sb.Backend.from_callable(lambda x: torch.cat([mlp(each) for each in x.split(1)]), "openblas")]
    result = sb.harden(mlp, x, on, defences=["guard", "supervisor"], budget=0.1, search_samples=1)
    for trial in result.trials:
        exec(trial.lines, scope := {"sb": sb, "model": mlp, "inputs": x, "on": on})
        assert "serve=on[1]" in trial.lines and torch.equal(scope["served"](x).argmax(1), mlp(x).argmax(1))


@pytest.mark.parametrize("check", [sb.harden, sb.scan])
def test_a_third_backend_is_refused_before_the_model_loads(check, x):
    with pytest.raises(sb.UsageError, match="takes two backends"):
        check("absent.py:model", x, ["eager"] * 3)


@pytest.fixture
def dated():
    model, x = nn.Sequential(nn.Linear(40, 32), nn.ReLU(), nn.Linear(32, 4, bias=False)).eval(), torch.randn(64, 40)
    model[0].weight.data[:, 0] /= 1.7e9
    x[:, 0] = 1.7e9
    return model, x


def test_a_timestamp_changes_no_answer(dated):
    result = sb.harden(*dated, ON, defences=["exact", "guard"], budget=0.1, search_samples=1)
    assert all(trial.holds and not trial.changed.count for trial in result.trials)


def test_an_exact_model_that_differs_beyond_rounding_is_not_recommended(mlp, x):
    # A float's conversion to an integer saturates in the exact arithmetic, and wraps in PyTorch.
    def model(x):
        return mlp(x) * (x[:, :5] * 300).to(torch.uint8)

    result = sb.harden(model, x, ON, defences=["exact", "guard"], budget=0.1, search_samples=1)
    assert result.trials[0].changed.count and not result.recommended
    assert "rounding" in result.trials[0].problem
