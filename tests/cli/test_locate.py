import json
import re
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from quantised_files import Textual, exported, quantised, subject

from samebits import reports
from samebits.cli.main import main

SCHEMA = json.loads((Path(reports.__file__).parent / "report.schema.json").read_text())
NAME = "<script>alert(1)</script> [red] $x$"
MODELS = f"""
import torch
from torch import nn
class Odd(nn.Module):
    def forward(self, x):
        return x / 0 if torch.is_grad_enabled() else x * 2
def faulty():
    model = nn.Sequential(nn.Linear(8, 8))
    model.add_module({NAME!r}, Odd())
    return model.eval()
def healthy():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval()
"""


@pytest.fixture
def locate(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(MODELS)
    np.save("x.npy", np.random.default_rng(0).normal(size=(40, 8)).astype("float32"))

    def run(model, other, *options):
        arguments = ["locate", f"models.py:{model}", "x.npy", "--on", "eager", "--on", other, *options]
        monkeypatch.setattr(sys, "argv", ["samebits", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capfd.readouterr().out

    return run


def test_a_fault_is_reported_in_every_form(locate):
    code, out = locate("faulty", "eager:grad=on", "--json", "r.json", "--html", "r.html", "--script", "fault.py")
    written, page = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail), Path("r.html").read_text()
    jsonschema.validate(written, SCHEMA)
    assert (code, written["module"], written["confirmed"], f"Located in {NAME}" in out) == (1, NAME, True, True)
    assert Path("fault.py").read_text() == written["script"]
    assert ("<script" in page, len(re.findall('alt="(The difference over depth|What each layer adds)', page))) == (
        False,
        2,
    )


def test_rounding_is_no_finding_and_has_shares(locate):
    code, out = locate("healthy", "eager:dtype=f64")
    assert (code, "contributes most" in out, "unexplained" in out) == (0, True, True)


def test_a_difference_that_could_not_be_taken_apart_is_no_pass(locate):
    code, out = locate("healthy", "eager:dtype=f64", "--budget", "0")
    assert (code, "Skipped" in out) == (2, True)


def test_the_script_does_not_overwrite_the_model(locate):
    assert locate("faulty", "eager:grad=on", "--script", "models.py")[0] == 2
    assert Path("models.py").read_text() == MODELS


def test_the_layers_to_keep_in_float_are_in_every_report(locate):
    module, x = subject(Textual)
    np.save("x.npy", x.numpy())
    with Path("models.py").open("a") as models:
        models.write("from quantised_files import Textual, subject\ndef textual():\n    return subject(Textual)[0]\n")
    file = quantised(exported(module, x, Path("float.onnx")), "nbits")
    _, printed = locate("textual", f"onnxruntime:file={file}", "--keep", "1", "--json", "r.json", "--html", "r.html")
    report = json.loads(Path("r.json").read_text())
    jsonschema.validate(report, SCHEMA)
    assert (report["module"], report["kept"]["lines"]) == ("head", "nodes_to_exclude=['/head/MatMul']")
    assert report["kept"]["lines"] in printed and "layers that do most damage" in printed
    assert "nodes_to_exclude" in Path("r.html").read_text()
