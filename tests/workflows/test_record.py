import copy
import importlib.resources
import json
import os
import subprocess
import sys

import jsonschema
import pytest
import torch
from helpers import faults
from torch import nn

import samebits as sb
from samebits import demo
from samebits.comparison import sampling

MODEL = "samebits.demo:classifier"


@pytest.fixture
def recorded(tmp_path):
    def recorded(model, inputs, on="eager", **options):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.run"
        sb.record(model, inputs, on, file, **options)
        return f"recorded:file={file}"

    return recorded


@pytest.fixture
def few_references(monkeypatch):
    monkeypatch.setattr(sampling, "FREE_WORK", 0)


def wrong_at(model, marked):
    return sb.Backend.from_callable(lambda x: model(x) + 0.01 * (x == marked).all(1, keepdim=True), "served")


def changed(result):
    return {each.what: (each.first, each.second) for each in result.pairs[0].changes}


def test_a_recording_gives_what_the_live_backend_gives(mlp, x, recorded):
    on = recorded(mlp, x, "openblas")
    live, replayed = sb.compare(mlp, x, ["openblas", "eager"]), sb.compare(mlp, x, [on, "eager"])
    assert (replayed.verdict, replayed.pairs[0].distances) == (live.verdict, live.pairs[0].distances)
    assert changed(replayed)["backend"] == ("openblas", "eager")
    again = sb.compare(mlp, None, ["openblas", on])
    assert (again.verdict, again.samples, changed(again)) == ("identical", 8, {})


def test_nested_inputs_layouts_and_side_effects_are_kept(recorded):
    def model(pair, *, scale, mask, unused):
        pair[1].mul_(2)
        return {"sum": (pair[0] * scale).sum((1, 2, 3)), "stride": torch.tensor(pair[0].stride()), "mask": ~mask}

    pair = [torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last), torch.randn(4).bfloat16()]
    on = recorded(model, call := sb.Call((pair,), {"scale": 0.1, "mask": torch.rand(4) > 0.5, "unused": None}))
    results = [sb.compare(model, inputs, [on, "eager"]) for inputs in (call, None)] + [sb.compare(None, None, [on, on])]
    assert [each.verdict for each in results] == ["identical"] * 3


def test_other_batches_and_a_limit_line_up_by_sample(mlp, x, recorded):
    on = recorded(mlp, list(x.split(3)), "eager:batch=1")
    assert sb.compare(mlp, x, [on, "eager:batch=1"]).verdict == "identical"
    result = sb.compare(mlp, None, [on, "eager:batch=1"], limit=4)
    assert (result.verdict, result.samples, "first 4 of 8" in str(result)) == ("identical", 4, True)


def test_a_model_that_mixes_its_batch_is_not_blamed_for_other_batches(x, recorded):
    def model(x):
        return x - x.mean(0)

    result = sb.compare(model, x, [recorded(model, list(x.split(4))), "eager"])
    assert (result.verdict, "other batches" in str(result)) == ("inconclusive", True)


def test_other_weights_are_named_and_are_no_fault(mlp, x, recorded):
    other = copy.deepcopy(mlp)
    other[2].bias.data[0] += 100
    ours, theirs = recorded(mlp, x), recorded(other, x)
    for result in (sb.compare(mlp, x, [theirs, "eager"]), sb.compare(None, None, [ours, theirs])):
        assert (result.verdict, result.flips, "weights" in changed(result)) == ("inconclusive", [], True)
        assert "other weights (1 of 4 tensors differ, first 2.bias)" in str(result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x + 1e-6 * (torch.arange(8) == 5)[:, None], "sample 5 differs by up to 1"),
        (lambda x: x.flip(0), "sample 0 differs"),
        (lambda x: [x, x], "--limit 8"),
        (lambda x: x[:, None], "float32 (8, 1, 64)"),
    ],
)
def test_other_inputs_are_named_and_are_no_fault(mlp, x, recorded, change, message):
    on = recorded(mlp, x)
    for result in (sb.compare(mlp, change(x), ["eager", on]), sb.compare(None, None, [recorded(mlp, change(x)), on])):
        assert (result.verdict, result.flips) == ("inconclusive", [])
        assert "other inputs" in str(result)
        assert message in str(result)


def test_other_code_on_the_same_weights_is_named_and_is_no_fault(mlp, x, recorded):
    other = nn.Sequential(mlp[0], nn.GELU(), mlp[2])
    ours, theirs = recorded(mlp, x), recorded(other, x)
    for result in (sb.compare(mlp, x, [theirs, "eager"]), sb.compare(None, None, [ours, theirs])):
        assert (result.verdict, "another model" in str(result)) == ("inconclusive", True)


def test_a_fault_is_found_on_whichever_side_it_is(mlp, x, recorded):
    good, bad = recorded(mlp, x), recorded(mlp, x, wrong_at(mlp, x[3]))
    assert faults(sb.compare(mlp, x, [good, wrong_at(mlp, x[3])])) == [("served", "values")]
    assert faults(sb.compare(mlp, x, ["eager", bad])) == [(bad, "values")]
    assert faults(sb.compare(None, None, [good, bad])) == [(bad, "values")]


def test_a_fault_on_a_sample_without_a_reference_is_never_a_pass(mlp, x, recorded, few_references):
    good, bad = recorded(mlp, x), recorded(mlp, x, wrong_at(mlp, x[3]))
    alone = sb.compare(None, None, [good, bad])
    assert (alone.verdict, "on sample 3" in str(alone)) == ("inconclusive", True)
    assert [(each.side, each.sample) for each in sb.compare(mlp, None, [good, bad]).faults] == [(bad, 3)]
    judged = recorded(mlp, x, wrong_at(mlp, x[3]), reference="all")
    assert sb.compare(None, None, [good, judged]).faults[0].sample == 3


@pytest.mark.parametrize("on", ["openblas", "eager:batch=1", "eager:dtype=bf16"])
def test_healthy_recordings_compare_without_the_model(recorded, few_references, on):
    result = sb.compare(None, None, [recorded(MODEL, demo.IMAGES), recorded(MODEL, demo.IMAGES, on)])
    assert (result.verdict, result.sides[1].accuracy.share > 0.8) == ("rounding", True)


def test_a_crash_or_a_random_model_is_replayed_as_such(mlp, x, recorded):
    crashing = sb.Backend.from_callable(lambda x: mlp(x) if len(x) > 2 else 1 / 0)
    on = recorded(mlp, list(x.split(6)), crashing)
    assert faults(sb.compare(mlp, list(x.split(6)), ["eager", on])) == [(on, "crash")]
    random = recorded(nn.Dropout(), x)
    assert sb.compare(None, None, [random, random]).verdict == "inconclusive"


def test_probes_show_chimeras_that_hold_on_the_real_backends(classifier, images, recorded):
    on = recorded(MODEL, demo.IMAGES, "openblas", probes=16, limit=16)
    result = sb.compare(MODEL, None, [on, "eager"])
    assert (result.ok, result.probes.total, len(result.chimeras) >= 3) == (True, 16, True)
    for chimera in result.chimeras:
        answers = [int(sb.run(classifier, chimera.input[None] / 255, each).argmax()) for each in ("openblas", "eager")]
        assert list(chimera.answers.values()) == answers
        assert answers[0] != answers[1]
        assert torch.equal(chimera.original, images[chimera.index])
    assert sb.compare(MODEL, None, [on, "openblas"]).chimeras == []
    there = recorded(MODEL, on.partition("=")[2])
    assert [each.index for each in sb.compare(None, None, [on, there]).chimeras] == [
        each.index for each in result.chimeras
    ]
    assert "not in every recording" in str(sb.compare(None, None, [on, recorded(MODEL, demo.IMAGES, limit=16)]))


def test_a_recording_can_only_be_compared(mlp, x, recorded):
    on = recorded(mlp, x)
    for job in (lambda: sb.search(mlp, x, ["eager", on]), lambda: sb.run(mlp, x, on)):
        with pytest.raises(sb.UsageError, match="--probes"):
            job()
    with pytest.raises(sb.UsageError, match="name MODEL"):
        sb.compare(None, None, [on, "eager"])
    assert "--probes" in sb.audit(mlp, x, ["eager", on]).skipped[0]
    assert "on the machine that made it" in str(sb.locate(mlp, x, ["eager", recorded(mlp, x, wrong_at(mlp, x[0]))]))


def test_a_failed_recording_leaves_the_earlier_file(mlp, x, tmp_path):
    (file := tmp_path / "a.run").write_text("earlier")
    with pytest.raises(sb.UsageError, match="cannot be recorded"):
        sb.record(lambda x, other: x, (x, object), "eager", file)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a.run", "earlier")]


def test_the_commands(command, tmp_path):
    given = [MODEL, demo.IMAGES, "--limit", "8"]
    assert command("record", *given, "--on", "openblas", "-o", "a.run", "--probes", "--json", "a.json")[0] == 0
    on = ["--on", "recorded:file=a.run", "--on", "eager"]
    code, out, _ = command("compare", *given, *on, "--json", "r.json", "--html", "r.html", "-o", "split")
    saved = json.loads((tmp_path / "r.json").read_text())["chimeras"]
    assert (code, "backend from openblas to eager" in out, len(saved) > 0) == (0, True, True)
    schema = json.loads(importlib.resources.files("samebits.reports").joinpath("report.schema.json").read_text())
    for name in ("a.json", "r.json"):
        jsonschema.validate(json.loads((tmp_path / name).read_text()), schema)
    assert len(list((tmp_path / "split").iterdir())) == len(saved)
    assert command("compare", MODEL, *on, "--fail-on", "chimeras")[0] == 1
    assert command("compare", *on[:2], *on[:2])[0] == 0
    assert command("compare", MODEL, "a.run", "--on", "eager", "--on", "eager", "--fail-on", "chimeras")[0] == 2
    assert command("compare", "samebits.demo:network", *on)[0] == 2
    assert "a file of its own" in command("compare", MODEL, *on, "--json", "a.run")[2]


def needs_cpu(flag):
    return pytest.mark.skipif(not torch.cpu.get_capabilities().get(flag), reason=f"this CPU has no {flag}")


@pytest.mark.parametrize(
    ("there", "here"),
    [
        pytest.param("default", "avx2", marks=needs_cpu("avx2")),
        pytest.param("avx2", "avx512", marks=needs_cpu("avx512_f")),
    ],
)
def test_a_recording_made_with_other_instructions(tmp_path, there, here):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nfrom samebits import demo\n"
        "*first, last = demo.classifier().module\n"
        "def net(): return nn.Sequential(*first, nn.LayerNorm(128), nn.Softmax(1), nn.LayerNorm(128), last)"
    )

    def run(capability, *args):
        line = [sys.executable, "-m", "samebits", *args, "--on", "eager"]
        return subprocess.run(line, cwd=tmp_path, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True)

    run(there, "record", "net.py:net", demo.IMAGES, "--probes", "-o", "a.run")
    run(here, "compare", "net.py:net", "--on", "recorded:file=a.run", "--json", "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert {"what": "instructions", "first": there, "second": here} in report["pairs"][0]["changes"]
    assert (report["verdict"], len(report["chimeras"]) > 0) == ("rounding", True)
