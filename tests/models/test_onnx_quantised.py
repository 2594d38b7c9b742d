"""The reference's quantised and fused operators agree with ONNX Runtime's, one node at a time."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from samebits.models.onnx_graph.module import OnnxModule

draw = np.random.default_rng(0)
STANDARD = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "SimplifiedLayerNormalization", "CastLike")


def real(*shape):
    return draw.standard_normal(shape).astype(np.float32)


def whole(*shape, below=256, least=0, dtype=np.uint8):
    return draw.integers(least, below, shape).astype(dtype)


def signed(*shape):
    """Of seven bits, on which no kernel saturates."""
    return whole(*shape, least=-64, below=64, dtype=np.int8)


def scales(*shape):
    return np.asarray(draw.uniform(0.01, 0.03, shape), np.float32)


def steps(*shape):
    """Quantised values, their scale and their zero point."""
    return [whole(*shape), scales(), np.uint8(120)]


def graph_of(kind, inputs, outputs=("y",), then=(), **attributes):
    names = ["" if values is None else f"in{place}" for place, values in enumerate(inputs)]
    node = helper.make_node(kind, names, outputs, domain="" if kind in STANDARD else "com.microsoft", **attributes)
    constants = [
        numpy_helper.from_array(np.asarray(values), name) for name, values in zip(names, inputs, strict=True) if name
    ]
    ports = [helper.make_empty_tensor_value_info(name) for name in (then[-1].output if then else outputs) if name]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node, *then], kind, [], ports, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_agree(model):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {})
    for module in (OnnxModule(model), OnnxModule(model).double()):
        found = module()
        for ours, theirs in zip(found.values() if isinstance(found, dict) else [found], expected, strict=True):
            theirs = torch.from_numpy(theirs)
            if theirs.is_floating_point():
                torch.testing.assert_close(ours.float(), theirs, atol=2e-5 * float(theirs.abs().max()), rtol=0)
            else:
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                apart = (ours.int() - theirs.int()).abs()
                assert apart.max() <= 1 and apart.float().mean() < 0.05


OUT = [np.float32(0.04), np.uint8(110)]
TOKENS, MASK = whole(2, 5, below=9, dtype=np.int32), np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
PROJECTION = [real(2, 5, 8), real(8, 24), real(24)]
BLOCKS = {"K": 40, "N": 6, "block_size": 16}
NODES = [
    ("DynamicQuantizeLinear", [real(4, 9)], {"outputs": ["y", "scale", "zero"]}),
    ("DynamicQuantizeLinear", [np.zeros(4, np.float32)], {"outputs": ["y", "scale", "zero"]}),
    ("DequantizeLinear", [whole(4, 10, below=16, dtype=ml_dtypes.uint4), scales(4, 3)], {"block_size": 4}),
    ("QLinearAdd", [*steps(4, 50), *steps(50), *OUT], {}),
    ("QLinearMul", [*steps(4, 50), *steps(4, 1), *OUT], {}),
    ("QLinearSigmoid", [*steps(4, 50), np.float32(1 / 256), np.uint8(0)], {}),
    ("QLinearLeakyRelu", [*steps(4, 50), *OUT], {"alpha": 0.2}),
    ("QLinearSoftmax", [*steps(9, 3, 4), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset": 13}),
    ("QLinearSoftmax", [*steps(9, 3, 4), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset": 11}),
    ("QLinearGlobalAveragePool", [*steps(2, 30, 3, 3), *OUT], {"channels_last": 0}),
    ("QLinearGlobalAveragePool", [*steps(2, 3, 3, 30), *OUT], {"channels_last": 1}),
    ("QLinearAveragePool", [*steps(2, 3, 6, 6), *OUT], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    ("QLinearConcat", [*OUT, *steps(2, 30), *steps(2, 9)], {"axis": 1}),
    ("QLinearWhere", [real(4, 9) > 0, *steps(4, 9), *steps(4, 9), *OUT], {}),
    ("QGemm", [*steps(4, 8), signed(6, 8), scales(6), np.zeros(6, np.int8)], {"transB": 1, "alpha": 0.5}),
    ("QGemm", [*steps(8, 9), *steps(8, 6), whole(6, below=900, dtype=np.int32), *OUT], {"transA": 1}),
    ("DynamicQuantizeMatMul", [real(2, 3, 8), signed(8, 6), scales(6), signed(6), real(6)], {}),
    ("MatMulIntegerToFloat", [whole(2, 3, 8), signed(8, 6), scales(), scales(6), np.uint8(9), None, real(6)], {}),
    ("MatMulNBits", [real(2, 3, 40), whole(6, 3, 8), scales(18)], BLOCKS),
    ("MatMulNBits", [real(3, 40), whole(6, 3, 8), scales(6, 3), whole(6, 2), None, real(6)], BLOCKS),
    ("MatMulNBits", [real(3, 40), whole(6, 3, 8), scales(6, 3), real(6, 3) + 8], BLOCKS),
    ("MatMulNBits", [real(3, 40), whole(6, 3, 16), scales(6, 3), whole(6, 3)], BLOCKS | {"bits": 8}),
    ("MatMulNBits", [real(3, 40), whole(6, 3, 4), scales(6, 3)], BLOCKS | {"bits": 2}),
    ("GatherBlockQuantized", [whole(9, 24), TOKENS, scales(9, 3)], {"block_size": 16}),
    ("GatherBlockQuantized", [whole(9, 24), TOKENS, scales(9, 3), whole(9, 2)], {"block_size": 16}),
    ("GatherBlockQuantized", [whole(9, 32), TOKENS, scales(9, 2)], {"block_size": 16, "bits": 8}),
    ("GatherBlockQuantized", [whole(9, 32, below=16, dtype=ml_dtypes.uint4), TOKENS, scales(9, 2)], {"block_size": 16}),
    (
        "GatherBlockQuantized",
        [signed(9, 32).astype(ml_dtypes.int4), TOKENS, scales(9, 2), signed(9, 2).astype(ml_dtypes.int4)],
        {"block_size": 16},
    ),
    (
        "QAttention",
        [whole(2, 5, 8), signed(8, 24), real(24), scales(), scales(24), MASK, np.uint8(128)],
        {"num_heads": 2},
    ),
    ("Attention", PROJECTION, {"num_heads": 2, "unidirectional": 1}),
    ("Attention", [*PROJECTION, MASK, None, real(1, 2, 5, 5)], {"num_heads": 2, "scale": 0.3}),
    ("Attention", [*PROJECTION, np.int32([5, 3])], {"num_heads": 2, "qkv_hidden_sizes": [6, 6, 12]}),
    ("Attention", [*PROJECTION, np.int32([5, 4, 2, 1])], {"num_heads": 4}),
    ("MultiHeadAttention", [real(2, 3, 8), real(2, 5, 8), real(2, 5, 8), real(24), MASK], {"num_heads": 2}),
    ("FusedMatMul", [real(2, 4, 3), real(2, 5, 4)], {"transA": 1, "transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [real(3, 2, 4), real(5, 2, 4)], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ("Gelu", [real(4, 9)], {}),
    ("BiasGelu", [real(4, 9), real(9)], {}),
    ("FastGelu", [real(4, 9), real(9)], {}),
    ("QuickGelu", [real(4, 9)], {}),
    ("SimplifiedLayerNormalization", [real(2, 3, 8), real(8)], {"epsilon": 0.1}),
    (
        "SkipLayerNormalization",
        [real(2, 3, 8), real(2, 3, 8), real(8), real(8), real(8)],
        {"outputs": ["y", "", "", "sum"]},
    ),
    ("SkipSimplifiedLayerNormalization", [real(2, 3, 8), real(2, 3, 8), real(8)], {"outputs": ["y", "", "", "sum"]}),
    (
        "EmbedLayerNormalization",
        [TOKENS, MASK, real(9, 8), real(7, 8), real(2, 8), real(8), real(8), MASK],
        {"outputs": ["y", "lengths"]},
    ),
    (
        "QEmbedLayerNormalization",
        [
            *[TOKENS, MASK, whole(9, 8), whole(7, 8), whole(2, 8), whole(8), whole(8), MASK],
            *[*scales(5), *whole(5)],
        ],
        {"outputs": ["y", "lengths"]},
    ),
]


@pytest.mark.parametrize(("kind", "inputs", "settings"), NODES, ids=[node[0] for node in NODES])
def test_an_operator_agrees_with_onnx_runtime(kind, inputs, settings):
    if kind == "GatherBlockQuantized" and len(inputs) == 4:
        pytest.importorskip("onnxruntime", "1.32")  # 1.24 disagrees with it on packed zero points.
    assert_agree(graph_of(kind, inputs, **settings))


@pytest.mark.parametrize(
    "name", ["int4", "uint4", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_a_narrow_type_rounds_and_saturates_as_in_onnx_runtime(name):
    blocks = {"block_size": 16} if "int" in name else {}
    shape = (8, 4) if blocks else ()
    inputs = [real(8, 64) * np.logspace(-6, 4, 64, dtype=np.float32), scales(*shape)]
    back = helper.make_node("DequantizeLinear", ["y", "in1", "in2"], ["z"], **blocks)
    zero = np.full(shape, 2 if blocks else 0, getattr(ml_dtypes, name))
    model = graph_of("QuantizeLinear", [*inputs, zero], then=[back], **blocks)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    assert torch.equal(OnnxModule(model)(), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (graph_of("CastLike", [real(4), np.zeros(1, ml_dtypes.int4)]), "CastLike on 4-bit"),
        (graph_of("Attention", PROJECTION, num_heads=2, do_rotary=1), "Attention with do_rotary"),
        (graph_of("QuantizeLinear", [real(4), scales()], output_dtype=TensorProto.FLOAT8E5M2, saturate=0), "saturate"),
    ],
)
def test_what_the_reference_does_not_cover_is_refused_by_name(model, named):
    with pytest.raises(NotImplementedError, match=named):
        OnnxModule(model)()
