"""A check that was not made never gives exit code 0."""

from pathlib import Path

import numpy as np
import pytest

from samebits.execution.testbed import Testbed

MODELS = """
import sys, torch
from torch import nn
def net():
    print('building')
    return nn.Linear(8, 3).eval()
def quits(): sys.exit(0)
def raises(x): raise RuntimeError("no kernel")
def nan(x): return x[:, :3] * torch.nan
"""
BOTH = ["--on", "eager", "--on", "openblas"]


@pytest.fixture
def run(command, monkeypatch):
    monkeypatch.setattr(Testbed, "start_child", lambda *_: None)
    Path("models.py").write_text(MODELS)
    np.save("x.npy", np.random.default_rng(0).normal(size=(4, 8)).astype("float32"))
    return lambda name, *options, model="net": command(name, f"models.py:{model}", "x.npy", *options)


def against(served):
    return "--on", "eager", "--on", f"python:call=models.py:{served}"


def test_an_empty_fail_on_does_not_switch_the_findings_off(run):
    code, _, err = run("compare", *against("nan"), "--fail-on", "")
    assert (code, "are empty" in err) == (2, True)
    assert run("compare", *against("nan"), "--fail-on", "none")[0] == 0


def test_answers_that_were_not_compared_do_not_pass_as_unchanged(run):
    code, out, _ = run("compare", *against("raises"), "--fail-on", "flips", "--junit", "r.xml")
    assert (code, "Not checked: flips" in out, "<error" in Path("r.xml").read_text()) == (2, True, True)
    assert run("compare", *BOTH, "--answer", "none", "--fail-on", "flips")[0] == 2
    assert run("compare", *BOTH, "--answer", "none", "--fail-on", "fault,flips")[0] == 0
    assert run("compare", *BOTH, "--fail-on", "flips")[0] == 0


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--fail-on", "fault,suspicious"], 2)])
def test_an_audit_that_is_told_to_fail_on_the_scan_needs_a_conclusive_one(run, options, code):
    found, out, _ = run("audit", *BOTH, "--budget", "0", "--junit", "r.xml", *options)
    assert (found, "Inconclusive scan" in out, "<error" in Path("r.xml").read_text()) == (code, True, code == 2)


def test_a_model_that_exits_is_no_pass(run):
    code, _, err = run("compare", *BOTH, model="quits")
    assert (code, "sys.exit(0)" in err) == (2, True)


def test_a_search_on_a_backend_that_gives_nan_is_inconclusive(run):
    code, out, _ = run("search", *against("nan"))
    assert (code, "nan gives NaN" in out) == (2, True)


def test_locate_does_not_explain_a_difference_that_only_batching_makes(run):
    Path("models.py").write_text("def net(x): return x * 0.1 if len(x) > 1 else x / 10")
    code, out, _ = run("locate", "--on", "eager:batch=1", "--on", "eager")
    assert (code, "differ only in batch=" in out, "--sweep" in out) == (2, True, True)


def test_a_sweep_builds_the_model_once_and_gives_advice(run):
    code, out, err = run("compare", *BOTH, "--sweep", "--html", "r.html")
    assert (code, err.count("building"), "No condition changed an answer" in out) == (0, 1, True)
    assert "No condition changed an answer" in Path("r.html").read_text()
