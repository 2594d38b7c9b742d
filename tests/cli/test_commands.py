import json
import subprocess
import sys

import pytest

from samebits import demo

MODEL = ["samebits.demo:classifier", str(demo.IMAGES)]
BOTH = ["--on", "eager", "--on", "openblas"]
SERVERS = """
import os, time
from torch import nn
def crashes(x): os.abort()
def hangs(x): time.sleep(600)
def chatty(x):
    print("noise on standard output")
    return x.flatten(1)[:, 300:310] * 1.1
def dropout(): return nn.Dropout()
def unseeded():
    layer = nn.Sequential(nn.Flatten(), nn.Linear(784, 2))
    layer[1].bias.data += os.getpid()
    return layer
"""


@pytest.fixture
def samebits(command, tmp_path):
    (tmp_path / "servers.py").write_text(SERVERS)
    return command


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "samebits", "--help"], capture_output=True, text=True
    )
    assert (done.returncode, "audit" in done.stdout, " torch\n" in done.stderr) == (0, True, False)


def test_the_demo(samebits, tmp_path):
    code, out, _ = samebits("demo", "--html", "out/report.html")
    assert (code, out.split(":")[0], "near 16 of 16" in out) == (0, "Rounding", True)
    assert (tmp_path / "out/report.html").stat().st_size > 10_000


def test_backends_are_listed(samebits):
    code, out, _ = samebits("backends")
    assert code == 0
    assert all(name in out for name in ("inductor", "onnxruntime", "openblas", "cublas"))


def test_chimeras_fail_a_search_and_split_again_when_loaded(samebits, tmp_path):
    assert samebits("search", *MODEL, *BOTH, "--limit", "5")[0] == 1
    assert samebits("compare", MODEL[0], "chimeras", *BOTH, "--json", "r.json")[0] == 1
    assert json.loads((tmp_path / "r.json").read_text())["flips"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--fail-on", "chimeras"], 1)])
def test_chimeras_fail_an_audit_only_on_request(samebits, options, code):
    assert samebits("audit", *MODEL, *BOTH, "--limit", "2", *options)[0] == code


def test_backends_that_crash_or_hang_are_findings_and_the_audit_goes_on(samebits, tmp_path):
    broken = ["--on", "python:call=servers.py:crashes", "--on", "python:call=servers.py:hangs"]
    code, out, _ = samebits("audit", *MODEL, *BOTH, *broken, "--limit", "2", "--timeout", "6", "--json", "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert [pair["verdict"] for pair in report["comparison"]["pairs"]] == ["rounding", "fault", "fault"]
    assert (code, len(report["chimeras"]), "Aborted" in out, "gave no answer in" in out) == (1, 2, True, True)


def test_what_a_model_prints_stays_out_of_the_results(samebits):
    on = ["--on", "eager", "--on", "python:call=servers.py:chatty"]
    code, out, _ = samebits("compare", "servers.py:chatty", MODEL[1], *on, "--limit", "2")
    assert (code, out.split(":")[0], "noise" in out) == (0, "Identical", False)


def test_inconclusive_is_exit_code_2(samebits):
    assert samebits("compare", "servers.py:dropout", MODEL[1], "--on", "eager", "--on", "eager")[0] == 2


def test_the_quick_study(samebits):
    code, out, _ = samebits("study", "chimeras", "--quick", *BOTH, "--only", "table 2")
    assert (code, "carlini-wagner" in out) == (0, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([*MODEL, "--on", "eager", "--on", "tensorrt"], "no backend 'tensorrt'"),
        ([*MODEL, "--on", "eager"], "at least 2 backends"),
        ([MODEL[0], ".", *BOTH], "holds no images"),
        (["torch.nn:Identity", "absent.npy", *BOTH], "do not exist"),
        (["torch.nn:Linear", MODEL[1], *BOTH], "Cannot load"),
        (["servers.py:unseeded", MODEL[1], *BOTH], "other weights each time"),
        ([*MODEL, *BOTH, "--json", "."], "Cannot write"),
        (["servers.py:chatty", MODEL[1], *BOTH, "--json", "servers.py"], "a file of its own"),
    ],
)
def test_bad_input_gets_one_sentence_and_exit_code_2(samebits, args, message):
    code, out, err = samebits("compare", *args)
    assert (code, out, "Traceback" in err) == (2, "", False)
    assert message in err.splitlines()[-1]


def test_a_comparison_and_its_reports_load_no_compiler():
    program = (
        "import sys, samebits.cli.output, samebits.reports.writing, samebits.detection.scanning\n"
        "print([each for each in ('torch._dynamo', 'numba') if each in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
