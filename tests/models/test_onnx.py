import importlib
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import needs
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import samebits as sb
from samebits.models.onnx_graph.module import OnnxModule
from samebits.models.onnx_graph.reading import from_array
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
    assert "Det" not in OPERATORS
    file = save(tmp_path / "m.onnx", [node("Det", "x", "y")], [None, 4, 4, 4])
    x = x.view(-1, 4, 4, 4)
    result = sb.compare(file, x, LEVELS[::2])
    error = (sb.run(file, x, "onnxruntime") - x.double().det()).abs().max()
    assert (result.ok, max(result.sides[0].errors.values())) == (True, pytest.approx(float(error)))


def test_an_operator_outside_the_standard_is_inconclusive(tmp_path, x):
    nodes = [node("Trilu", "x", "y", domain="com.microsoft")]
    result = sb.compare(save(tmp_path / "m.onnx", nodes, [8, 64]), x, LEVELS)
    assert (result.verdict, "no standard ONNX operator" in str(result)) == ("inconclusive", True)


def test_a_files_own_half_precision_is_no_fault(tmp_path, x):
    nodes = [node("Cast", "half", "a", to=1), node("MatMul", "x wide", "b"), node("MatMul", "b a", "y")]
    weights = {"half": torch.randn(9, 4).half(), "wide": torch.randn(64, 9)}
    file = save(tmp_path / "m.onnx", nodes, [8, 64], weights)
    assert sb.compare(file, x, LEVELS[::2]).ok
    assert "name the PyTorch model" in str(sb.locate(file, x, ["onnxruntime", "eager:dtype=f64"]))


def test_a_quantised_file_is_judged_against_its_own_graph(tmp_path, x):
    nodes = [node("QuantizeLinear", "x step", "a"), node("DequantizeLinear", "a step", "y")]
    result = sb.compare(save(tmp_path / "m.onnx", nodes, [8, 64], {"step": np.float32(0.02)}), x, LEVELS[::2])
    assert (result.ok, result.sides[1].questions["runtime"].status) == (True, "answered")


def test_pictures_reach_a_graph_that_takes_bytes_with_channels_last(tmp_path, pixels):
    file = save(tmp_path / "m.onnx", [node("Cast", "x", "y", to=1)], [None, 8, 8, 3], kind=TensorProto.UINT8)
    Image.fromarray((last := pixels[0].permute(1, 2, 0)).numpy()).save(tmp_path / "a.png")
    assert torch.equal(sb.run(file, tmp_path, "onnxruntime")[0], last[None].float())
    for wrong, message in ((last[None] / 255, "takes uint8"), ({"image": last[None]}, "takes x")):
        with pytest.raises(sb.UsageError, match=message):
            sb.run(file, wrong, "onnxruntime")


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_a_sample_of_onnxs_own_cases_is_right_plainly_and_in_float64(benchmark):
    pytest.importorskip("onnx", "1.24")  # Older releases expect other results of MaxUnpool and QLinearMatMul.
    cases = benchmark("onnx_cases")
    plain = [case for case in cases.node_cases() if cases.is_plain(case)]
    one_for_each_operator = {case.model.graph.node[-1].op_type: case for case in plain}
    sample = [*one_for_each_operator.values(), *plain[::20]]
    outcomes = {(case.name, wide): cases.outcome(case, wide) for case in sample for wide in (False, True)}
    assert not [case for case, outcome in outcomes.items() if outcome == "wrong"]
    refused = {name for (name, _), outcome in outcomes.items() if outcome == "refused"}
    assert not [name for name in refused if not re.search("ada|momentum|bernoulli|training|image_dec|dilations", name)]


@pytest.mark.parametrize(
    "name",
    [
        "Hardmax",
        "MaxPool",
        "AveragePool",
        "ConvTranspose",
        "Upsample",
        "RNN",
        "GRU",
        "LSTM",
        "RoiAlign",
        "STFT",
        "Range",
        "Normalizer",
        "TreeEnsembleRegressor",
        "TreeEnsembleClassifier",
        "LinearClassifier",
        "SVMClassifier",
    ],
)
def test_old_opsets_and_unusual_settings_agree_with_onnx_runtime(benchmark, name):
    if name in ("RNN", "STFT"):
        pytest.importorskip("onnxruntime", "1.32")  # Older releases compute some of these otherwise.
    variations = benchmark("onnx_variations")
    drawn = [variations.variation(name, number) for number in range(6)]
    outcomes = {variations.outcome(variations.single_node(name, *parts), parts[1][0]) for parts in drawn}
    assert "agree" in outcomes and "differ" not in outcomes


def test_sizes_that_a_graph_computes_in_floats_keep_its_precision(tmp_path):
    """floor(10 * 0.7) is 7 in float32, 6 in float64, and 0.7 is another number in float16."""
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "old", to=1),
        node("Mul", "old scales", "scaled"),
        node("Floor", "scaled", "floored"),
        node("Cast", "floored", "sizes", to=7),
        node("Resize", "x   sizes", "small", mode="linear"),
        node("Div", "old scaled", "inverse"),
        node("Resize", "small  inverse", "y", mode="linear"),
    ]
    file = save(tmp_path / "m.onnx", nodes, [None, 2, 10, 20], {"scales": np.float32([1, 1, 0.7, 0.35])})
    x = torch.randn(3, 2, 10, 20)
    assert sb.compare(file, x, [LEVELS[0], "eager:dtype=f64"], answer=None).verdict == "rounding"
    assert sb.run(file, x, "eager:dtype=bf16").shape == sb.run(file, x, LEVELS[0]).shape


def test_a_scan_reads_values_from_the_graph_around_it(tmp_path, x):
    total, step, new, seen = (helper.make_tensor_value_info(name, 1, None) for name in ("total", "step", "new", "seen"))
    inner = [node("Mul", "step outer", "term"), node("Add", "total term", "new"), node("Tanh", "new", "seen")]
    body = helper.make_graph(inner, "body", [total, step], [new, seen])
    settings = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [1]}
    nodes = [
        node("ReduceMean", "x axes", "outer", keepdims=0),
        node("Scan", "outer x", "last y", body=body, num_scan_inputs=1, **settings),
    ]
    file = save(tmp_path / "m.onnx", nodes, [None, 6], {"axes": [1]})
    assert sb.compare(file, x[:, :6], [LEVELS[0], "eager:dtype=f64"], answer=None).verdict == "rounding"


def stumps(file, thresholds, count=1, labels=None):
    """`count` trees for each threshold, which vote 1 / count for the second class above it."""
    trees = np.arange(count * len(thresholds))
    forest = {
        "nodes_treeids": trees.repeat(3).tolist(),
        "nodes_nodeids": [0, 1, 2] * len(trees),
        "nodes_truenodeids": [1, 0, 0] * len(trees),
        "nodes_falsenodeids": [2, 0, 0] * len(trees),
        "nodes_featureids": [0, 0, 0] * len(trees),
        "nodes_values": np.repeat(thresholds, 3 * count).tolist(),
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * len(trees),
        "class_treeids": trees.tolist(),
        "class_nodeids": [2] * len(trees),
        "class_ids": [0] * len(trees),
        "class_weights": [1 / len(trees)] * len(trees),
    }
    labels = labels or {"classlabels_int64s": [4, 2]}
    nodes = [
        node("TreeEnsembleClassifier", "x", "label chances", domain="ai.onnx.ml", **forest, **labels),
        node("ZipMap", "chances", "map", domain="ai.onnx.ml", **labels),
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in ("label", "map")]
    graph = helper.make_graph(nodes, "forest", [helper.make_tensor_value_info("x", 1, [None, 1])], outputs)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), file)
    return str(file)


def test_a_forest_is_sound_on_its_thresholds_and_at_fault_with_one_moved(tmp_path):
    x, below = torch.tensor([[0.1], [0.3], [0.7], [0.9]]), np.nextafter(np.float32(0.3), np.float32(0))
    file = stumps(tmp_path / "m.onnx", [0.1, 0.3, 0.7], count=300)
    assert sb.compare(file, x, [LEVELS[0], "eager:dtype=f64"]).verdict == "rounding"
    served = f"onnxruntime:file={stumps(tmp_path / 'other.onnx', [0.1, below, 0.7], count=300)}"
    assert [fault.side for fault in sb.compare(file, x, [LEVELS[0], served]).faults] == [served]


def test_a_tie_that_the_standard_decides_excuses_no_other_answer(tmp_path, x):
    def first_positive(name, **settings):
        nodes = [node("Sign", "x", "a"), node("ArgMax", "a", "b", axis=1, **settings), node("Cast", "b", "y", to=1)]
        return save(tmp_path / name, nodes, [None, 4])

    served = f"onnxruntime:file={first_positive('last.onnx', select_last_index=1)}"
    result = sb.compare(first_positive("first.onnx"), x[:, :4], [LEVELS[0], served], answer=None)
    assert [fault.side for fault in result.faults] == [served]


def test_class_labels_may_be_text(tmp_path):
    file = stumps(tmp_path / "m.onnx", [0.5], labels={"classlabels_strings": ["spam", "ham"]})
    found = OnnxModule(onnx.load(file))(torch.tensor([[0.0], [1.0], [0.2]]))
    assert torch.equal(found["label"], from_array(["spam", "ham", "spam"]))
    assert found["map"].tolist() == [[0, 1], [1, 0], [0, 1]]
    assert sb.compare(file, torch.rand(6, 1), [LEVELS[0], "eager"]).ok


def test_what_the_reference_does_not_know_is_inconclusive_and_named(tmp_path, x):
    nodes = [node("MaxRoiPool", "x rois", "y", pooled_shape=[2, 2])]
    file = save(tmp_path / "m.onnx", nodes, [1, 8, 8, 8], {"rois": np.float32([[0, 0, 0, 5, 5]])})
    result = sb.compare(file, x.view(1, 8, 8, 8), [LEVELS[0], "onnxruntime"], answer=None)
    assert (result.verdict, "MaxRoiPool" in str(result)) == ("inconclusive", True)


def test_a_program_loads_only_when_it_is_trusted(mlp, x, tmp_path):
    torch.export.save(torch.export.export(mlp, (x,)), file := tmp_path / "m.pt2")
    with pytest.raises(sb.UsageError, match=r"m\.pt2@trusted"):
        sb.load_model(file)
    assert sb.compare(f"{file}@trusted", x, ["eager", "openblas"]).ok
    assert torch.equal(sb.run(f"{file}@trusted", x), mlp(x))
