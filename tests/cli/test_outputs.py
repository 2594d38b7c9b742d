"""No output replaces a file that the run reads."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import samebits as sb

MODEL = """
import torch
from samebits_test_layers import scale
def build():
    layer = torch.nn.Linear(4, 2).eval()
    layer.load_state_dict(torch.load("weights.pt"))
    return layer
def double(x): return x * scale
"""
BOTH = ["--on", "eager", "--on", "eager"]


@pytest.fixture
def project(command):
    Path("net.py").write_text(MODEL)
    Path("samebits_test_layers.py").write_text("scale = 2")
    Path("pyproject.toml").write_text("[tool.samebits]")
    torch.save(torch.nn.Linear(4, 2).state_dict(), "weights.pt")
    np.save("x.npy", np.ones((2, 4), np.float32))
    Path("link.json").symlink_to("x.npy")
    os.link("x.npy", "hard.json")
    for folder in ("photos", "hub", "elsewhere"):
        Path(folder).mkdir()
    Image.new("RGB", (4, 4)).save("elsewhere/a.png")
    Path("photos/linked").symlink_to("../elsewhere")
    Path("hub/config.json").write_text("{}")
    Path("libblas.so").write_text("library")
    weights = onnx.numpy_helper.from_array(np.ones(400, np.float32), "w")
    graph = onnx.helper.make_graph([], "g", [], [], [weights])
    onnx.save(onnx.helper.make_model(graph), "m.onnx", save_as_external_data=True, location="tensors")
    return command


@pytest.mark.parametrize(
    "words",
    [
        "compare net.py:double x.npy --json link.json",
        "compare net.py:double x.npy --json hard.json",
        "compare net.py:double x.npy --html pyproject.toml",
        "compare net.py:double x.npy --sarif samebits_test_layers.py",
        "compare net.py:build x.npy --junit weights.pt",
        "compare net.py:double photos --json elsewhere/a.png",
        "compare hub@merged x.npy --json hub/config.json",
        "compare m.onnx x.npy --json tensors",
        "compare net.py:double x.npy --on onnxruntime:file=m.onnx,threads=1 --json tensors",
        "compare net.py:double x.npy --on blas:path=libblas.so --json libblas.so",
        "locate torch.nn:Identity x.npy --on python:call=net:double --script net.py",
        "scan net.py:double x.npy --base hub --json hub/config.json",
        "record net.py:double x.npy -o x.npy",
    ],
)
def test_a_file_that_is_read_is_not_replaced(project, words):
    file = Path(words.split()[-1])
    before = file.read_bytes()
    code, _, error = project(*words.split(), *BOTH)
    assert (code, "name a file of its own" in error, file.read_bytes()) == (2, True, before)


@pytest.mark.parametrize("outputs", ["--json r --html ./r", "--json r --out r", "--json r --junit r/s"])
def test_two_outputs_are_not_one_file(project, outputs):
    code, _, error = project("compare", "net.py:double", "x.npy", *BOTH, *outputs.split())
    assert (code, "name a file of its own" in error) == (2, True)


def test_a_report_replaces_the_last_one_and_keeps_its_mode(project):
    for _ in range(2):
        assert project("compare", "net.py:double", "photos", *BOTH, "--json", "photos/r.json")[0] == 0
        Path("photos/r.json").chmod(0o600)
    Path("old.json").write_text("old")
    Path("old.json").chmod(0o640)
    assert project("compare", "net.py:double", "x.npy", *BOTH, "--json", "old.json")[0] == 0
    assert (Path("old.json").stat().st_mode & 0o777, json.loads(Path("old.json").read_text())["schema"]) == (0o640, 1)


def test_python_functions_keep_off_those_files_too(project):
    result = sb.compare("net.py:double", "x.npy", ["eager", "eager"])
    for write in (sb.write_json, sb.write_html, sb.write_junit, sb.write_sarif):
        for file in ("net.py", "link.json"):
            with pytest.raises(sb.UsageError, match="name a file of its own"):
                write(result, file)
    with pytest.raises(sb.UsageError, match="name a file of its own"):
        sb.record("net.py:double", "x.npy", "eager", "x.npy")
