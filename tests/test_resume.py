import signal
import subprocess
import sys

import pytest
import torch

import samebits as sb

ON = ["eager", "openblas"]


def found(search):
    return [(each.index, each.input.tolist(), each.original.tolist(), each.answers) for each in search.chimeras]


def interrupted(model, calls, on, folder):
    def stopping():
        yield from calls[:-2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sb.compare(model, stopping(), on, resume=folder)


def resumed(result):
    return ["batches resumed" in side.evidence.work for side in result.sides]


def test_an_interrupted_comparison_goes_on_where_it_stopped(mlp, tmp_path):
    calls = list(torch.randn(10, 4, 64))
    expected = sb.compare(mlp, calls, ON).pairs[0]
    interrupted(mlp, calls, ON, tmp_path)
    damaged = next(tmp_path.glob("*/*.piece")).name
    for file in tmp_path.glob(f"*/{damaged}"):
        file.write_bytes(file.read_bytes()[:-30])
    pair = sb.compare(mlp, calls, ON, resume=tmp_path).pairs[0]
    assert (pair.distances, pair.second.errors) == (expected.distances, expected.second.errors)
    assert (pair.second.evidence.work.endswith("6 batches resumed"), list(tmp_path.iterdir())) == (True, [])


def test_a_callable_is_not_resumed(mlp, tmp_path):
    calls, wrong = list(torch.randn(6, 4, 64)), []
    on = [
        "eager",
        sb.Backend.from_callable(lambda x: -mlp(x) if wrong and torch.equal(x, calls[2]) else mlp(x), "mine"),
    ]
    interrupted(mlp, calls, on, tmp_path)
    wrong.append(True)
    result = sb.compare(mlp, calls, on, resume=tmp_path)
    assert (result.verdict, resumed(result), "mine is not resumed" in str(result)) == ("fault", [True, False], True)


def test_a_model_with_another_setting_is_not_resumed(tmp_path):
    model, calls = torch.nn.Hardtanh(max_val=5), [torch.full((2, 3), float(value)) for value in range(6)]
    interrupted(model, calls, ["eager", "eager"], tmp_path)
    model.max_val = 2
    assert resumed(sb.compare(model, calls, ["eager", "eager"], resume=tmp_path)) == [False, False]


@pytest.mark.parametrize("change", [False, True])
def test_a_file_is_known_by_its_sidecar_too(tmp_path, change):
    model, calls = torch.nn.Embedding(96, 64).eval(), list(torch.arange(96).split(16))
    file, on = tmp_path / "model.onnx", ["eager", f"onnxruntime:file={tmp_path / 'model.onnx'}"]
    torch.onnx.export(model, (calls[0],), file, external_data=True, verbose=False)
    interrupted(model, calls, on, tmp_path / "work")
    sidecar = tmp_path / "model.onnx.data"
    if change:
        sidecar.write_bytes(sidecar.read_bytes()[: 32 * 256] + bytes(256) + sidecar.read_bytes()[33 * 256 :])
    result = sb.compare(model, calls, on, resume=tmp_path / "work")
    assert (result.ok, resumed(result)) == (not change, [True, not change])


def test_an_interrupted_search_goes_on_where_it_stopped(classifier, images, tmp_path):
    calls = []

    def search(stop=None, **options):
        def counting(pixels):
            calls.append(pixels)
            if len(calls) == stop:
                raise KeyboardInterrupt
            return pixels

        calls.clear()
        return found(sb.search(classifier, images[:8], ON, preprocess=counting, **options))

    expected, whole = search(), len(calls)
    with pytest.raises(KeyboardInterrupt):
        search(whole - 1, resume=tmp_path)
    assert search(resume=tmp_path, target="random") != expected
    assert search(resume=tmp_path) == expected != []
    assert (len(calls) < whole / 2, list(tmp_path.iterdir())) == (True, [])


def test_a_killed_search_keeps_its_finished_samples(classifier, images, tmp_path):
    script = f"""
import os, pathlib, sys, samebits as sb
from samebits import demo
seen = []
def preprocess(pixels):
    seen.append(pixels)
    if sys.argv[1:] and len(list(pathlib.Path({str(tmp_path)!r}).glob("*/*.piece"))) == 3:
        os.kill(os.getpid(), 9)
    return pixels
options = dict(limit=None if sys.argv[1:] else 3, preprocess=preprocess, resume={str(tmp_path)!r})
search = sb.search(demo.classifier().module, demo.IMAGES, {ON}, **options)
print([int(chimera.input.sum()) for chimera in search.chimeras], len(seen))
"""
    assert subprocess.run([sys.executable, "-c", script, "kill"]).returncode == -signal.SIGKILL
    sums = [int(chimera.input.sum()) for chimera in sb.search(classifier, images[:3], ON).chimeras]
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{sums} 1\n"
