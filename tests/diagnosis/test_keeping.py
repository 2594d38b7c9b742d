import copy
import json

import onnxruntime
import pytest
import quantised_mistakes as mistakes
import torch
from quantised_files import Convolutional, exported, quantised, subject
from torch import nn

import samebits as sb
from samebits.errors import UsageError
from samebits.reports import html


def uneven(samples=64):
    """A weight far out of line, on an input that is always zero, coarsens the steps of layers 2 and 6."""
    torch.manual_seed(0)
    layers = [part for _ in range(4) for part in (nn.Linear(32, 32), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(32, 10)).eval()
    with torch.no_grad():
        for layer in model[::2]:
            layer.weight *= 2
        for place, size in ((2, 14), (6, 7)):
            model[place - 2].weight[0], model[place - 2].bias[0], model[place].weight[:, 0] = 0, 0, size
    return model, torch.randn(samples, 32)


def as_file(model, x, tmp_path, way="dynamic", **settings):
    return quantised(exported(model, x, tmp_path / "float.onnx"), way, x, **settings)


def on(file):
    return ["eager", f"onnxruntime:file={file}"]


def squared_error(file, model, x, **settings):
    (got,) = onnxruntime.InferenceSession(file, **settings).run(None, {"x": x.numpy()})
    return float((torch.from_numpy(got) - model(x).detach()).square().sum())


def test_a_file_s_layers_are_ranked_and_the_recipe_does_what_was_verified(tmp_path):
    model, x = uneven()
    file = as_file(model, x, tmp_path)
    found = sb.locate(model, x, on(file), keep=2)
    assert (found.verdict, found.module, found.confirmed) == ("quantisation", "2", False)
    assert sum(layer.share for layer in found.damage) == pytest.approx(1, abs=0.1)
    assert [layer.module for layer in found.damage if layer.name in found.kept.layers] == ["2", "6"]
    redone = as_file(model, x, tmp_path, **eval(f"dict({found.kept.lines})"))
    before, after = found.kept.curve
    left = squared_error(redone, model, x) / squared_error(file, model, x)
    assert found.kept.met and left == pytest.approx(after.damage / before.damage, rel=0.2) and left < 0.2

    report = json.loads(json.dumps(found.to_dict()))
    assert report["kept"]["lines"] in str(found) and len(report["damage"]) == 5
    page = html.render(found, None)
    assert "share of the damage" in page and "The damage against the number of layers" in page


def test_by_default_the_fewest_layers_remove_half_the_damage(tmp_path):
    model, x = uneven()
    kept = sb.locate(model, x, on(as_file(model, x, tmp_path))).kept
    assert (len(kept.layers), kept.met, kept.limit) == (1, True, "half the damage")


def test_the_fewest_layers_meet_a_limit_on_changed_answers(tmp_path):
    model, x = uneven(2000)
    backends = on(as_file(model, x, tmp_path))
    kept = sb.locate(model, x, backends, max_flip_rate=0.04).kept
    runs = {run.kept: run for run in kept.curve}
    assert kept.met and runs[len(kept.layers)].flip_rate.high <= 0.04 < runs[len(kept.layers) - 1].flip_rate.high
    loose = sb.locate(model, x, backends, max_flip_rate=0.9)
    assert (loose.kept.layers, loose.kept.met, loose.code) == ([], True, "")


def test_a_limit_that_no_set_meets_is_said_to_be_so(tmp_path):
    model, x = uneven()
    found = sb.locate(model, x, on(as_file(model, x, tmp_path)), max_flip_rate=0.001)
    assert (found.kept.met, len(found.kept.layers), found.code) == (False, 5, "")
    assert "is not met" in str(found) and "more samples" in found.kept.outcome


def test_a_kept_convolution_is_not_quantised_again_by_the_runtime(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))).eval()
    model[0].weight.data[0], model[0].bias.data[0], model[1].weight.data[:, 0] = 0, 0, 5
    x = torch.randn(16, 8, 6, 6)
    file = as_file(model, x, tmp_path, "QDQ", reduce_range=True)
    kept = sb.locate(model, x, on(file), keep=1).kept
    excluded, _, session = (eval(f"dict({line}\n)") for line in kept.lines.splitlines())
    redone = as_file(model, x, tmp_path, "QDQ", reduce_range=True, **excluded)
    assert kept.met and squared_error(redone, model, x, **session) < 0.1 * squared_error(file, model, x)


def test_a_module_s_layers_are_kept_by_a_torchao_filter():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = uneven()
    quantize_(served := copy.deepcopy(model), Int8WeightOnlyConfig())
    kept = sb.locate(model, x, ["eager", sb.Backend.from_callable(served)], keep=2).kept
    assert (sorted(kept.layers), kept.met) == (["2", "6"], True)
    quantize_(redone := copy.deepcopy(model), Int8WeightOnlyConfig(), **eval(f"dict({kept.lines})"))
    assert (redone(x) - model(x)).norm() < 0.3 * (served(x) - model(x)).norm()


@pytest.mark.parametrize("mistake", [mistakes.scales, mistakes.no_bias])
def test_a_mistake_is_located_in_its_own_layer_and_not_in_the_first(mistake, tmp_path):
    model, x = subject(Convolutional)
    file = as_file(model, x, tmp_path, "QDQ", per_channel=True, reduce_range=True)
    found = sb.locate(model, x, on(mistakes.planted(file, "/block/block.0/Conv", mistake)))
    assert (found.verdict, found.module, found.confirmed, found.kept) == ("fault", "block.0", True, None), str(found)


def test_a_function_that_cannot_be_opened_gets_no_layer():
    model, x = uneven()
    served = sb.Backend.from_callable(lambda x: (model(x) * 64).round() / 64, dtype="int8")
    found = sb.locate(model, x, ["eager", served])
    assert (found.module, found.unanswered) == (None, True) and "cannot be opened" in found.skipped[0]


def test_keeping_no_layers_is_refused():
    with pytest.raises(UsageError, match="1 or more"):
        sb.locate(*uneven(), ["eager", "eager"], keep=0)
