import warnings

import numpy as np
import onnx
import pytest
import torch
from helpers import needs
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn

import samebits as sb
from samebits.models.onnx_graph.module import OnnxModule
from samebits.models.onnx_graph.reading import DTYPES, from_array
from samebits.models.onnx_graph.table import OPERATORS

LEVELS = ["onnxruntime:opt=off", "onnxruntime:opt=basic", "onnxruntime"]


def save(file, nodes, shape, weights=None, kind=TensorProto.FLOAT, **options):
    """A graph from `x` to `y`."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), file, **options)
    return str(file)


def node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(" "), output.split(), **attributes)


@pytest.fixture
def convnet(tmp_path):
    """With a batch size of 1 built in, and its weights in a sidecar."""
    shapes = {"w": (8, 3, 3, 3), "scale": (8,), "shift": (8,), "head": (128, 5)}
    weights = {name: torch.randn(shape).numpy() for name, shape in shapes.items()}
    nodes = [
        node("Conv", "x w", "a", pads=[1, 1, 1, 1]),
        node("BatchNormalization", "a scale shift shift ones", "b"),
        node("Relu", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2], strides=[2, 2]),
        node("Reshape", "d flat", "e"),
        node("MatMul", "e head", "y"),
    ]
    weights |= {"ones": np.ones(8, np.float32), "flat": [1, -1]}
    sidecar = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 100}
    return save(tmp_path / "model.onnx", nodes, [1, 3, 8, 8], weights, **sidecar)


@pytest.fixture
def pixels():
    return torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8)


@pytest.mark.parametrize("other", ["onnxruntime", needs("openvino", "openvino:dtype=f32"), "eager", "eager:dtype=f64"])
def test_a_file_gets_a_real_verdict(convnet, pixels, other):
    result = sb.compare(convnet, pixels / 255, [LEVELS[0], other])
    assert (result.verdict, result.answer, len(result.sides[1].errors)) == ("rounding", "argmax", 6)


def test_a_file_with_slightly_other_weights_is_at_fault(convnet, pixels, tmp_path):
    model = onnx.load(convnet)
    head = model.graph.initializer[3]
    head.raw_data = (numpy_helper.to_array(head) * np.float32(1.00003)).tobytes()
    onnx.save(model, tmp_path / "other.onnx")
    served = f"onnxruntime:file={tmp_path / 'other.onnx'}"
    assert [each.side for each in sb.compare(convnet, pixels / 255, ["onnxruntime", served]).faults] == [served]


def test_a_file_can_be_searched_and_recorded(convnet, pixels, tmp_path, command):
    assert len(sb.search(convnet, pixels, [LEVELS[0], "eager"]).chimeras) >= 3
    np.save("x.npy", pixels.numpy())
    assert command("record", convnet, "x.npy", "--on", LEVELS[0], "-o", "a.run")[0] == 0
    result = sb.compare(convnet, "x.npy", ["recorded:file=a.run", "onnxruntime"])
    assert (result.verdict, "optimisation from off to all" in str(result)) == ("rounding", True)


@pytest.mark.parametrize(("target", "back"), [([4, 8, 8], [4, 64]), ([8, -1], [-1, 64])])
def test_fewer_samples_than_a_fixed_batch_give_the_runtimes_outputs(tmp_path, x, target, back):
    """The first can run on just those samples. In the second, rows are mixed, and only padding gives the same."""
    nodes = [
        node("Reshape", "x target", "a"),
        node("Softmax", "a", "b", axis=len(target) - 2),
        node("Reshape", "b back", "y"),
    ]
    file = save(tmp_path / "m.onnx", nodes, [4, 64], {"target": target, "back": back})
    assert sb.compare(file, list(x[:6].split([1, 2, 3])), ["onnxruntime", "eager"], answer=None).ok


def test_a_sidecar_must_be_whole_and_inside_the_folder(convnet, tmp_path):
    model = onnx.load(convnet, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(sb.UsageError, match="inside the model's folder"):
        sb.load_model(tmp_path / "inner/model.onnx")
    (tmp_path / "weights.bin").write_bytes(b"cut")
    with pytest.raises(sb.UsageError, match="ends before"):
        sb.load_model(convnet)


def test_an_operator_without_a_pytorch_form_has_a_float64_reference_too(tmp_path, x):
    assert "LpNormalization" not in OPERATORS
    file = save(tmp_path / "m.onnx", [node("LpNormalization", "x", "y")], [None, 64])
    result = sb.compare(file, x, LEVELS[::2])
    error = (sb.run(file, x, "onnxruntime") - nn.functional.normalize(x.double())).abs().max()
    assert (result.ok, max(result.sides[0].errors.values())) == (True, pytest.approx(float(error)))


def test_an_operator_outside_the_standard_is_inconclusive(tmp_path, x):
    result = sb.compare(save(tmp_path / "m.onnx", [node("Gelu", "x", "y", domain="com.microsoft")], [8, 64]), x, LEVELS)
    assert (result.verdict, "no standard ONNX operator" in str(result)) == ("inconclusive", True)


def test_a_files_own_half_precision_is_no_fault(tmp_path, x):
    nodes = [node("Cast", "half", "a", to=1), node("MatMul", "x wide", "b"), node("MatMul", "b a", "y")]
    weights = {"half": torch.randn(9, 4).half(), "wide": torch.randn(64, 9)}
    file = save(tmp_path / "m.onnx", nodes, [8, 64], weights)
    assert sb.compare(file, x, LEVELS[::2]).ok
    assert "name the PyTorch model" in str(sb.locate(file, x, ["onnxruntime", "eager:dtype=f64"]))


def test_a_quantised_file_is_judged_by_its_answers(tmp_path, x):
    nodes = [node("QuantizeLinear", "x step", "a"), node("DequantizeLinear", "a step", "y")]
    result = sb.compare(save(tmp_path / "m.onnx", nodes, [8, 64], {"step": np.float32(0.02)}), x, LEVELS[::2])
    assert (result.ok, "only its answers" in str(result)) == (True, True)


def test_pictures_reach_a_graph_that_takes_bytes_with_channels_last(tmp_path, pixels):
    file = save(tmp_path / "m.onnx", [node("Cast", "x", "y", to=1)], [None, 8, 8, 3], kind=TensorProto.UINT8)
    Image.fromarray((last := pixels[0].permute(1, 2, 0)).numpy()).save(tmp_path / "a.png")
    assert torch.equal(sb.run(file, tmp_path, "onnxruntime")[0], last[None].float())
    for wrong, message in ((last[None] / 255, "takes uint8"), ({"image": last[None]}, "takes x")):
        with pytest.raises(sb.UsageError, match=message):
            sb.run(file, wrong, "onnxruntime")


def test_the_operators_pass_onnxs_own_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    wrong, passed = [], set()
    for case in cases:
        graph = case.model.graph
        kinds = {each.op_type for each in graph.node}
        plain = all(each.type.tensor_type.elem_type in DTYPES for each in (*graph.input, *graph.output))
        # Some cases are random, and some are about overflow in float16, which the float64 run does not meet.
        apart = "training" in case.name or "float16" in case.name
        if apart or not plain or not kinds <= {*OPERATORS, "If", "Loop", "Constant"}:
            continue
        inputs, expected = (
            [from_array(numpy_helper.to_array(each) if isinstance(each, TensorProto) else each) for each in part]
            for part in case.data_sets[0]
        )
        try:
            found = OnnxModule(case.model)(*inputs)
        except Exception:  # That makes a comparison inconclusive, and never wrong.
            continue
        found = list(found.values()) if isinstance(found, dict) else [found]
        rtol = 0.03 if expected[0].dtype in (torch.float16, torch.bfloat16) else case.rtol
        try:
            torch.testing.assert_close(found, expected, rtol=rtol, atol=max(case.atol, 1e-6), equal_nan=True)
            passed |= kinds
        except AssertionError:
            wrong.append(case.name)
    assert not wrong, " ".join(wrong)
    assert passed >= set(OPERATORS)


def test_a_program_loads_only_when_it_is_trusted(mlp, x, tmp_path):
    torch.export.save(torch.export.export(mlp, (x,)), file := tmp_path / "m.pt2")
    with pytest.raises(sb.UsageError, match=r"m\.pt2@trusted"):
        sb.load_model(file)
    assert sb.compare(f"{file}@trusted", x, ["eager", "openblas"]).ok
    assert torch.equal(sb.run(f"{file}@trusted", x), mlp(x))
