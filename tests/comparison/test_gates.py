from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import against
from scipy.stats import binomtest
from torch import nn

import samebits as sb
from samebits.comparison.intervals import AccuracyDrop, MeanKl
from samebits.reports.failing import exit_code


def one_in_twenty(count):
    """Labelled scores of which every twentieth is a near tie, which `nudged` turns wrong."""
    scores = torch.stack([torch.rand(count) + 1, -torch.rand(count)], 1)
    scores[::20, 1] = scores[::20, 0] - 1e-3
    return sb.Call(scores, labels=torch.zeros(count, dtype=torch.long))


def nudged(scores):
    return scores + torch.tensor([0, 2e-3])


def gated(count, **limits):
    return against(nn.Identity(), one_in_twenty(count), nudged, dtype="int8", **limits)


@pytest.mark.parametrize("name", ["max_flip_rate", "max_accuracy_drop"])
def test_a_gate_is_decided_by_its_interval(name):
    results = [gated(200, **{name: limit}) for limit in (0.01, 0.04, 0.07, 0.2)]
    assert [result.pairs[0].gates[0].outcome for result in results] == ["failed", *["inconclusive"] * 2, "passed"]
    assert [result.verdict for result in results] == ["quantisation", *["inconclusive"] * 2, "quantisation"]
    assert [(result.ok, exit_code(result)) for result in results] == [(False, 1), (False, 2), (False, 2), (True, 0)]
    more = results[2].pairs[0].gates[0].more_samples
    assert f"about {more:,} more samples" in str(results[2])
    enough = -(-(200 + more) // 20) * 20
    assert [gated(count, **{name: 0.07}).ok for count in (enough - 40, enough)] == [False, True]


def test_changed_answers_are_findings_unless_a_limit_says_otherwise():
    assert gated(200).findings == gated(200, max_accuracy_drop=0.2, max_flip_rate=0).findings == {"flips"}


def test_a_broken_limit_is_a_finding_whatever_else_is_open_or_named():
    result = gated(200, max_accuracy_drop=0.01, max_flip_rate=0.06)
    assert (result.verdict, result.findings) == ("quantisation", {"loss"})
    assert [exit_code(result, fail_on) for fail_on in (None, "fault", "none")] == [1, 1, 2]


def test_a_limit_that_cannot_be_measured_is_inconclusive(mlp, x):
    for limits, words in (({"max_kl": 1}, "language model"), ({"max_accuracy_drop": 0.5}, "no labels")):
        result = sb.compare(mlp, x, ["eager", "eager"], **limits)
        assert (result.verdict, words in str(result)) == ("inconclusive", True)


@pytest.mark.parametrize("limits", [{"max_kl": -1}, {"max_kl": float("nan")}, {"max_accuracy_drop": 1}])
def test_impossible_limits_are_refused(mlp, x, limits):
    with pytest.raises(sb.UsageError, match="The allowed"):
        sb.compare(mlp, x, ["eager", "eager"], **limits)


def test_the_paired_test_is_mcnemars():
    assert AccuracyDrop(100, 9, 2).p_value == pytest.approx(binomtest(2, 11).pvalue)
    assert AccuracyDrop(100, 0, 0).high == pytest.approx(1.96**2 / (100 + 1.96**2), rel=1e-3)
    assert (AccuracyDrop(5, 5, 0).high, AccuracyDrop(5, 0, 5).low) == (1, -1)


def test_the_intervals_cover_the_truth():
    random = np.random.default_rng(0)
    drops = [AccuracyDrop(80, *random.multinomial(80, [0.06, 0.02, 0.92])[:2].tolist()) for _ in range(400)]
    kls = [MeanKl.of([(kl, 16) for kl in random.exponential(0.1, 12).tolist()]) for _ in range(400)]
    for estimates, truth in ((drops, 0.04), (kls, 0.1)):
        assert 0.92 < np.mean([estimate.low <= truth <= estimate.high for estimate in estimates]) < 0.99


def test_gates_on_the_command_line_in_the_settings_and_in_junit(command, tmp_path):
    code = "import torch\nbuild = torch.nn.Identity\ndef serve(x):\n    return x + torch.tensor([0, 2e-3])\n"
    (tmp_path / "model.py").write_text(code)
    call = one_in_twenty(200)
    np.savez("inputs.npz", x=call.args[0].numpy(), labels=call.labels.numpy())
    (tmp_path / "pyproject.toml").write_text("[tool.samebits]\nmax-accuracy-drop = 0.01\n")
    on = "--on", "eager", "--on", "python:call=model.py:serve,dtype=int8"
    code, out, _ = command("compare", "model.py:build", "inputs.npz", *on, "--max-flip-rate", 0.06, "--junit", "r.xml")
    assert (code, "is over --max-accuracy-drop 0.01" in out, "ULP" in out) == (1, True, False)
    cases = ElementTree.parse("r.xml").iter("testcase")
    outcomes = {case.get("name").partition(":")[0]: case[0].tag for case in cases}
    assert outcomes == {"fault": "system-out", "skipped": "skipped", "flips": "error", "loss": "failure"}
