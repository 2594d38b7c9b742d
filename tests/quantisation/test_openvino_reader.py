import pytest
import torch
from nncf_files import load_nncf, nncf_quantised, planted
from quantised_files import Convolutional, Textual, exported, subject

import samebits as sb
from samebits.backends.backend import Backend
from samebits.backends.openvino import load_openvino
from samebits.errors import CannotRun
from samebits.execution.local import LocalExecutor
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.quantisation.matching import match_layers, run_twin
from samebits.quantisation.readers import open_quantised
from samebits.quantisation.tracing import trace_layers

pytest.importorskip("openvino")
INT4 = {"group_size": 32, "all_layers": True}
WAYS = [
    (Convolutional, "static", {}, "int8"),
    (Convolutional, "fp8", {}, "fp8"),
    (Textual, "smooth", {}, "int8"),
    (Textual, "int8_asym", {}, "int8"),
    (Textual, "int4_sym", INT4, "int4"),
]


def on(file):
    """In float32 between the quantised layers, so that only quantisation shows."""
    return Backend.parse(f"openvino:file={file},dtype=f32")


@pytest.mark.filterwarnings("ignore:.*IgnoredScope")
@pytest.mark.parametrize(("kind", "way", "settings", "format_name"), WAYS)
def test_layers_are_read_matched_and_put_back_as_the_recipe_would(kind, way, settings, format_name, tmp_path):
    module, x = subject(kind)
    source, call, model = exported(module, x, tmp_path / "float.onnx"), Call((x,)), Model(module, "model")
    found = open_quantised(on(nncf_quantised(source, way, x, **settings)), model)
    matching = match_layers(found.layers, trace_layers(module, call)[0])
    names = ["stem.0", "block.0", "head"] if kind is Convolutional else ["table", "up", "down", "head"]
    assert ([match.source.name for match in matching.matches], found.format) == (names, format_name)
    assert not matching.unmatched and not found.unread
    for match in matching.matches:
        assert 0.3 < ((match.layer.weight - match.weight) / match.layer.step).abs().max() < 1.1
        assert match.rescaling is None and (match.layer.bias is None) == (match.source.bias is None)

    def run(backend):
        return LocalExecutor(backend, model, call).run(call)

    with torch.no_grad():
        lost = (run(found.backend) - module(x)).norm()
        assert 0.3 < (run_twin(module, call, matching.matches) - module(x)).norm() / lost < 3
        kept = matching.matches[1:]
        recipe = eval(f"dict({found.recipe([match.layer.name for match in kept])})", {"nncf": load_nncf()})
        redone = run(on(nncf_quantised(source, way, x, **settings, **recipe)))
        ours = run(found.with_float(kept, tmp_path))
        assert (ours - module(x)).norm() < lost and (ours - redone).norm() < 0.4 * lost


def test_a_float_file_is_not_opened_and_an_unknown_format_is_named(tmp_path):
    module, x = subject(Textual)
    source, model, library = exported(module, x, tmp_path / "float.onnx"), Model(module, "model"), load_openvino()
    library.save_model(library.convert_model(source), tmp_path / "float.xml")
    assert open_quantised(on(tmp_path / "float.xml"), model) is None
    with pytest.raises(CannotRun, match="nf4"):
        open_quantised(on(nncf_quantised(source, "nf4", **INT4)), model)


def compared(module, x, file):
    return sb.compare(module, x, ["eager", f"openvino:file={file}"])


@pytest.mark.parametrize(
    ("kind", "way", "settings"),
    [*(way[:3] for way in WAYS), (Textual, "static", {}), (Textual, "int4_asym", INT4 | {"scale_estimation": True})],
)
def test_an_honest_ir_is_sound(kind, way, settings, tmp_path):
    module, x = subject(kind)
    result = compared(module, x, nncf_quantised(exported(module, x, tmp_path / "float.onnx"), way, x, **settings))
    assert result.sides[1].questions["soundness"].status == "answered", str(result)


@pytest.mark.parametrize(
    ("kind", "way", "settings", "layer", "mistakes"),
    [
        (Convolutional, "static", {}, "/block/block.0/Conv/WithoutBiases", ["scales", "groups", "bias"]),
        (Textual, "smooth", {}, "/down/MatMul", ["scales", "bias"]),
        (Textual, "int4_asym", INT4, "/up/MatMul", ["scales", "groups", "zero", "bias"]),
    ],
)
def test_a_mistake_in_an_ir_is_traced_to_its_layer(kind, way, settings, layer, mistakes, tmp_path):
    module, x = subject(kind)
    file = nncf_quantised(exported(module, x, tmp_path / "float.onnx"), way, x, **settings)
    for mistake in mistakes:
        result = compared(module, x, planted(file, layer, mistake))
        assert [(cause.name, layer in cause.where) for cause in result.causes] == [("weights", True)], mistake


@pytest.mark.parametrize("factor", [255, 1 / 20])
def test_an_ir_calibrated_on_other_inputs_is_a_fault(factor, tmp_path):
    module, x = subject(Convolutional)
    file = nncf_quantised(exported(module, x, tmp_path / "float.onnx"), "static", x * factor)
    cause = compared(module, x, file).causes[0]
    assert cause.name == "calibration" and cause.where.startswith("the input x")
