"""Does the runtime compute what the quantised graph says?"""

import platform

import onnx
import pytest
import torch
from helpers import MISSING, needs
from nncf_files import nncf_quantised
from onnx import helper, numpy_helper
from quantised_files import Convolutional, Textual, exported, quantised, subject

import samebits as sb
from samebits.backends.onnxruntime import OnnxRuntime

needs_openvino = pytest.mark.skipif(bool(MISSING["openvino"]), reason="it needs OpenVINO")
# Weights of seven bits, on which no CPU's kernels saturate.
NARROW = {"reduce_range": True}


def runtime_of(model, x, backend):
    return sb.compare(model, x, ["eager", backend]).sides[1]


def made(kind, way, folder, **settings):
    module, x = subject(kind)
    return module, x, quantised(exported(module, x, folder / "float.onnx"), way, x, **settings)


def fuse_wrongly(monkeypatch, file, change):
    """Make ONNX Runtime compute another graph than the file's, as a bad fusion would."""
    model, session = onnx.load(file), OnnxRuntime._session
    change(model.graph)
    onnx.save(model, wrong := file.with_name("wrong.onnx"))
    monkeypatch.setattr(OnnxRuntime, "_session", lambda self, path, title: session(self, wrong, title))


def scale_a_layer(graph):
    scale = [
        tensor for tensor in graph.initializer if "scale" in tensor.name and "bias" not in tensor.name and tensor.dims
    ][-1]
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * 1.2, scale.name))


@pytest.mark.parametrize("runtime", ["onnxruntime", needs("openvino")])
@pytest.mark.parametrize(
    ("kind", "way", "settings"),
    [(Convolutional, "QDQ", NARROW), (Textual, "dynamic", NARROW), (Textual, "nbits", {"accuracy_level": 4})],
)
def test_an_honest_runtime_computes_the_graph(runtime, kind, way, settings, tmp_path):
    module, x, file = made(kind, way, tmp_path, **settings)
    assert runtime_of(module, x, f"{runtime}:file={file}").questions["runtime"].status == "answered"


@pytest.mark.parametrize(
    ("kind", "way"), [(Convolutional, "QDQ"), (Convolutional, "QOperator"), (Textual, "dynamic"), (Textual, "nbits")]
)
def test_a_bad_fusion_is_the_runtimes_fault(kind, way, tmp_path, monkeypatch):
    module, x, file = made(kind, way, tmp_path, **{} if way == "nbits" else {"per_channel": True, **NARROW})
    fuse_wrongly(monkeypatch, file, scale_a_layer)
    side = runtime_of(module, x, f"onnxruntime:file={file}")
    assert side.fault and side.questions["runtime"].status == "failed"


def test_a_wrong_scale_in_the_file_is_not_blamed_on_the_runtime(tmp_path):
    module, x, file = made(Convolutional, "QDQ", tmp_path, per_channel=True, **NARROW)
    model = onnx.load(file)
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == "head.weight_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * 2, scale.name))
    onnx.save(model, file)
    answers = runtime_of(module, x, f"onnxruntime:file={file}").questions
    assert answers["soundness"].status == "failed" and "bias" in answers["runtime"].detail


def test_int8_activations_need_the_accuracy_level_that_allows_them(tmp_path, monkeypatch):
    def lower(graph):
        for node in (node for node in graph.node if node.op_type == "MatMulNBits"):
            node.attribute.append(helper.make_attribute("accuracy_level", 4))

    module, x, file = made(Textual, "nbits", tmp_path)
    fuse_wrongly(monkeypatch, file, lower)
    assert runtime_of(module, x, f"onnxruntime:file={file}").questions["runtime"].status == "failed"


def test_a_dynamic_range_that_another_sample_sets_is_no_fault_of_the_runtime(mlp, tmp_path):
    x = torch.randn(16, 64)
    x[7] *= 30
    file = quantised(exported(mlp, x, tmp_path / "float.onnx"), "dynamic")
    assert runtime_of(mlp, x, f"onnxruntime:file={file}").questions["runtime"].status == "answered"


def test_a_graph_without_a_reference_is_not_checkable_by_the_operators_name(tmp_path):
    module, x, file = made(Textual, "dynamic", tmp_path)
    model = onnx.load(file)
    model.graph.node.append(helper.make_node("Trilu", [model.graph.output[0].name], ["y"], domain="com.microsoft"))
    model.graph.output[0].name = "y"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, file)
    answer = runtime_of(module, x, f"onnxruntime:file={file}").questions["runtime"]
    assert answer.status == "not checkable" and "com.microsoft.Trilu" in answer.detail
    assert sb.compare(file, x, ["onnxruntime:opt=off", "onnxruntime"]).verdict == "inconclusive"


def test_a_quantised_file_as_the_model_shows_a_fault_that_both_runtimes_share(tmp_path, monkeypatch):
    _, x, file = made(Convolutional, "QDQ", tmp_path, per_channel=True, **NARROW)
    on = ["onnxruntime:opt=off", "onnxruntime"]
    honest = sb.compare(file, x, [*on, "eager"])
    assert honest.ok and [side.questions["runtime"].status for side in honest.sides[:2]] == ["answered"] * 2
    fuse_wrongly(monkeypatch, file, scale_a_layer)
    assert [side.questions["runtime"].status for side in sb.compare(file, x, on).sides] == ["failed"] * 2


@needs_openvino
@pytest.mark.parametrize(("kind", "way"), [(Convolutional, "static"), (Textual, "int8_sym")])
def test_openvino_computes_an_ir(kind, way, tmp_path):
    module, x = subject(kind)
    file = nncf_quantised(exported(module, x, tmp_path / "float.onnx"), way, x)
    assert runtime_of(module, x, f"openvino:file={file}").questions["runtime"].status == "answered"


@needs_openvino
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 kernels saturate")
def test_kernels_without_vnni_saturate_and_that_is_a_fault(mlp, x, tmp_path, monkeypatch):
    file = nncf_quantised(exported(mlp, x, tmp_path / "float.onnx"), "static", x)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    result = sb.compare(mlp, x, ["eager", f"openvino:file={file}"], isolate=True)
    assert (result.verdict, result.sides[1].questions["runtime"].status) == ("fault", "failed")
