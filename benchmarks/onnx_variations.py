"""The ONNX reference against ONNX Runtime: python benchmarks/onnx_variations.py [DRAWS [OPERATOR...]]

ONNX's own cases cover only the newest opset and a few settings. This draws opsets, attributes and shapes at random, and
judges ONNX Runtime, with no optimisation, as a comparison would.
"""

import random
import sys
import zlib
from collections import Counter

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx_cases import reference_of

from samebits.backends.onnxruntime import _runtime
from samebits.inputs.call import Call
from samebits.models.onnx_graph.module import OnnxModule
from samebits.models.onnx_graph.reading import from_array
from samebits.reference.envelope import Envelope
from samebits.reference.model import NoReference

VARIATIONS = {}
"""For each operator, a function of its name and a `Draw` that gives (opset, inputs, attributes, number of outputs)."""


class Draw:
    def __init__(self, seed):
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)

    def __call__(self, *options):
        return self.random.choice(options)

    def ints(self, low, high, count):
        return [self.random.randint(low, high) for _ in range(count)]

    def floats(self, *shape):
        return self.arrays.standard_normal(shape, np.float32)

    def whole(self, low, high, *shape, dtype=np.int64):
        return self.arrays.integers(low, high, shape).astype(dtype)

    def some(self, **attributes):
        """About half of them."""
        return {name: value for name, value in attributes.items() if self(True, False)}


def varies(names):
    return lambda function: VARIATIONS.update(dict.fromkeys(names.split(), function))


@varies("Softmax LogSoftmax Hardmax LpNormalization ArgMax ArgMin Flatten")
def along_an_axis(name, draw):
    return draw(9, 11, 13, 22), [draw.floats(2, 3, 4, 5)], draw.some(axis=draw(0, 1, 2, -1)), 1


@varies("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp")
def reduction(name, draw):
    x = draw.floats(2, 3, 4) if "Log" in name or draw(0, 1) else draw.whole(-5, 5, 2, 3, 4, dtype=np.int32)
    axes, keep = draw([0], [-1], [0, 2]), draw.some(keepdims=0)
    if draw(0, 1):
        return draw(11, 12), [x], keep | draw.some(axes=axes), 1
    return 18, [x, np.int64(draw(axes, []))], keep | draw.some(noop_with_empty_axes=1), 1


def window(draw, rank, dilates=True):
    kernel = draw.ints(1, 4, rank)
    padding = draw({}, *[{"pads": [draw.random.randrange(size) for size in kernel * 2]}] * 3, "auto")
    settings = {"kernel_shape": kernel} | draw.some(strides=draw.ints(1, 3, rank))
    if padding == "auto":
        return settings | {"auto_pad": draw("SAME_UPPER", "SAME_LOWER", "VALID")}
    return settings | padding | (draw.some(dilations=draw.ints(1, 2, rank)) if dilates else {})


@varies("MaxPool AveragePool LpPool")
def pool(name, draw):
    rank, opset = draw(1, 2, 3), draw(9, 11, 19, 22)
    settings = window(draw, rank, opset >= (11 if name == "MaxPool" else 19))
    if opset >= (19 if name == "LpPool" else 11):
        settings |= draw.some(ceil_mode=1)
    own = {"MaxPool": {"storage_order": 1}, "AveragePool": {"count_include_pad": 1}, "LpPool": {"p": draw(1, 3)}}
    outputs = draw(1, 2) if name == "MaxPool" else 1
    return opset, [draw.floats(2, 2, *draw.ints(7, 10, rank))], settings | draw.some(**own[name]), outputs


@varies("Conv ConvTranspose ConvInteger QLinearConv")
def convolution(name, draw):
    rank, group = draw(1, 2, 3), draw(1, 2)
    settings, shape = window(draw, rank) | {"group": group}, (2, 4, *draw.ints(7, 9, rank))
    kernel, strides = settings["kernel_shape"], settings.get("strides", [1] * rank)
    if name == "Conv":
        return draw(9, 11, 22), [draw.floats(*shape), draw.floats(6, 4 // group, *kernel), draw.floats(6)], settings, 1
    if name == "ConvTranspose":
        wanted = [size * step + draw(-1, 0) for size, step in zip(shape[2:], strides, strict=True)]
        settings |= draw({}, {"output_padding": [step - 1 for step in strides]}, {"output_shape": wanted})
        return draw(9, 11, 22), [draw.floats(*shape), draw.floats(4, 3, *kernel), draw.floats(3 * group)], settings, 1
    x, w = draw.whole(0, 255, *shape, dtype=np.uint8), draw.whole(0, 255, 6, 4 // group, *kernel, dtype=np.uint8)
    if name == "ConvInteger":
        return 13, [x, w, np.uint8(120), np.uint8(131)], settings, 1
    scales, zero = abs(draw.floats(*draw((), (6,)))), np.uint8(125)
    bias = draw.whole(-999, 999, 6, dtype=np.int32)
    return 13, [x, np.float32(0.013), zero, w, scales, zero, np.float32(7.1), zero, bias], settings, 1


@varies("Resize Upsample")
def resize(name, draw):
    x = draw.floats(2, 2, *draw.ints(5, 12, 2))
    scales = [draw(1, 1.5, 1.7, 2, 3, *[0.3, 0.5, 0.6, 0.7] * (name == "Resize")) for _ in range(2)]
    opset = draw(7, 9) if name == "Upsample" else draw(10, 11, 13, 18, 19, 19)
    if opset < 11:
        settings, scales = draw.some(mode="linear"), np.float32([1, 1, *scales])
        return (opset, [x], settings | {"scales": scales}, 1) if opset == 7 else (opset, [x, scales], settings, 1)
    rules = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    rule, mode = draw(*rules, *["half_pixel_symmetric"] * (opset > 18)), draw("nearest", "linear", "cubic")
    settings = {"coordinate_transformation_mode": rule, "mode": mode}
    settings |= draw.some(nearest_mode=draw("floor", "ceil", "round_prefer_ceil"), extrapolation_value=3.0)
    settings |= draw.some(cubic_coeff_a=-0.5, exclude_outside=1) if mode == "cubic" else {}
    if opset >= 18:
        settings |= draw.some(axes=[2, 3]) | (draw.some(antialias=1) if mode != "nearest" else {})
    leading, none = 0 if "axes" in settings else 2, np.float32([])
    roi = np.float32([0] * leading + [0.1, 0.23] + [1] * leading + [0.8, 1.2]) if rule == rules[-1] else none
    if draw(0, 1):
        return opset, [x, roi, np.float32([1] * leading + scales)], settings, 1
    settings |= {} if leading else draw.some(keep_aspect_ratio_policy=draw("not_larger", "not_smaller"))
    return opset, [x, roi, none if opset == 11 else None, np.int64([2] * leading + draw.ints(1, 20, 2))], settings, 1


@varies("RNN GRU LSTM")
def recurrent(name, draw):
    gates, count = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[name]
    direction = draw("forward", "reverse", "bidirectional")
    sides, settings = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 4}
    inputs = [draw.floats(5, 3, 2), draw.floats(sides, 4 * gates, 2) / 2, draw.floats(sides, 4 * gates, 4) / 2]
    optional = [draw.floats(sides, 8 * gates), draw.whole(0, 6, 3, dtype=np.int32), draw.floats(sides, 3, 4)]
    optional += [draw.floats(sides, 3, 4), draw.floats(sides, 12)] * (name == "LSTM")
    settings |= draw.some(clip=0.7, **{"RNN": {}, "GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}[name])
    if draw(0, 1):
        names = ("Relu", "Tanh", "Sigmoid", "Softsign", "LeakyRelu", "HardSigmoid", "Elu", "Affine", "ScaledTanh")
        # Gates without a bound would overflow.
        gates = [draw("Sigmoid", "HardSigmoid", "Softsign")] * (count > 1)
        settings["activations"] = [*gates, *(draw(*names) for _ in range(count - len(gates)))] * sides
        settings |= {f"activation_{key}": abs(draw.floats(sides * count)) / 2 for key in ("alpha", "beta")}
    return draw(7, 14, 22), inputs + [draw(None, value) for value in optional], settings, 2 + (name == "LSTM")


@varies("RoiAlign")
def regions(name, draw):
    opset, corners = draw(10, 16, 22), draw.floats(3, 2) * 2 + 2
    settings = draw.some(mode="max", output_height=3, output_width=2, sampling_ratio=2, spatial_scale=0.6)
    settings |= draw.some(coordinate_transformation_mode="output_half_pixel") if opset > 10 else {}
    rois = np.concatenate([corners, corners + abs(draw.floats(3, 2)) * 5], 1)
    return opset, [draw.floats(2, 2, 8, 9), rois, draw.whole(0, 2, 3)], settings, 1


@varies("GridSample")
def grid(name, draw):
    opset = draw(16, 20, 22)
    rank, modes = (2, ("bilinear", "bicubic")) if opset == 16 else (draw(2, 3), ("linear", "cubic"))
    settings = draw.some(mode=draw("nearest", *modes), align_corners=1, padding_mode=draw("border", "reflection"))
    return opset, [draw.floats(2, 2, *draw.ints(3, 7, rank)), draw.floats(2, *[4] * rank, rank)], settings, 1


@varies("DFT STFT")
def spectrum(name, draw):
    parts = draw(1, 2)
    settings = {"onesided": draw(0, 1) if parts == 1 else 0}
    if name == "STFT":
        return (
            17,
            [draw.floats(2, 40, parts), np.int64(draw(3, 8)), draw(None, draw.floats(12)), np.int64(12)],
            settings,
            1,
        )
    inputs, axis = [draw.floats(2, 6, 8, parts), draw(None, np.int64(5), np.int64(16))], draw(None, 1, 2, -2)
    settings = draw(settings, {"inverse": 1})
    if draw(0, 1):
        return 17, inputs, settings | ({"axis": axis} if axis else {}), 1
    return 20, [*inputs, axis and np.int64(axis)], settings, 1


@varies("NonMaxSuppression")
def suppression(name, draw):
    limits = [np.int64([draw(0, 3, 50)]), np.float32([draw(0, 0.1, 0.5)]), np.float32([draw(-1, 0.3)])]
    inputs = [abs(draw.floats(2, 12, 4)), draw.floats(2, 3, 12), *limits[: draw(0, 1, 2, 3, 3, 3)]]
    return draw(10, 11), inputs, draw.some(center_point_box=1), 1


@varies("TreeEnsembleClassifier TreeEnsembleRegressor")
def forest(name, draw):
    """Trees of one split, whose thresholds are values of the input."""
    x, count, width = draw.floats(9, 3), draw(1, 7, 1000), draw(1, 2, 3)
    trees, modes = np.arange(count), ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
    settings = {
        "nodes_treeids": trees.repeat(3),
        "nodes_nodeids": [0, 1, 2] * count,
        "nodes_truenodeids": [1, 0, 0] * count,
        "nodes_falsenodeids": [2, 0, 0] * count,
        "nodes_featureids": (trees % 3).repeat(3),
        "nodes_values": x[trees % 8, trees % 3].repeat(3),
        "nodes_modes": [mode for _ in trees for mode in (f"BRANCH_{draw(*modes)}", "LEAF", "LEAF")],
    }
    x[8] = np.nan
    kind, votes = "class" if "Classifier" in name else "target", 2 * count * width
    weights = draw(draw.floats(votes), np.float32(draw.whole(0, 9, votes) > 0) / count)
    listed = {"treeids": trees.repeat(2 * width), "nodeids": np.tile(np.repeat([1, 2], width), count)}
    listed |= {"ids": list(range(width)) * 2 * count, "weights": weights}
    settings |= {f"{kind}_{key}": values for key, values in listed.items()}
    settings |= draw.some(nodes_missing_value_tracks_true=draw.ints(0, 1, 3 * count), base_values=draw.floats(width))
    settings |= draw.some(post_transform=draw("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"))
    if kind == "class":
        return 3, [x], settings | {"classlabels_int64s": [7, 3, 5][: max(2, width)]}, 2
    return 3, [x], settings | {"n_targets": width, "aggregate_function": draw("SUM", "AVERAGE", "MIN", "MAX")}, 1


@varies("LinearClassifier LinearRegressor SVMClassifier SVMRegressor")
def linear(name, draw):
    x, width = draw.floats(9, 4), draw(2, 3, 4)
    settings = draw.some(post_transform=draw("NONE", "LOGISTIC", "SOFTMAX"))
    settings |= {"classlabels_ints": [7, 3, 5, 1][:width]} if "Classifier" in name else {}
    if name.startswith("Linear"):
        settings |= {"coefficients": draw.floats(width * 4), "intercepts": draw.floats(width)}
        return (1, [x], settings, 2) if "Classifier" in name else (1, [x], settings | {"targets": width}, 1)
    settings |= {"kernel_type": draw("LINEAR", "POLY", "RBF", "SIGMOID"), "kernel_params": [0.3, 0.5, draw(2.0, 3.0)]}
    settings["support_vectors"], pairs = draw.floats(width * 5 * 4), width * (width - 1) // 2
    if name == "SVMRegressor":
        settings |= {"n_supports": width * 5, "coefficients": draw.floats(width * 5), "rho": draw.floats(1)}
        return 1, [x], settings | draw.some(one_class=1), 1
    settings |= {"vectors_per_class": [5] * width, "coefficients": draw.floats((width - 1) * width * 5)}
    settings |= draw({}, {"prob_a": draw.floats(pairs), "prob_b": draw.floats(pairs)})
    return 1, [x], settings | {"rho": draw.floats(pairs)}, 2


def vary(name, function):
    VARIATIONS[name] = lambda _, draw: function(draw)


def _tokens(draw):
    grams = {
        "ngram_counts": [0, 3],
        "ngram_indexes": [*draw((0, 1), (1, 0)), 2, 3, 4],
        "pool_int64s": [0, 1, 2, 0, 1, 2, 2],
    }
    lengths = {"min_gram_length": draw(1, 2), "max_gram_length": 2, "max_skip_count": draw(0, 2)}
    return grams | lengths | {"mode": draw("TF", "IDF", "TFIDF")} | draw.some(weights=draw.floats(5))


def _bits(draw):
    return [draw.whole(0, 8, 3, 4, dtype=np.uint32), draw.whole(1, 8, 4, dtype=np.uint32)]


for _name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less"):
    vary(_name, lambda draw: (18, _bits(draw), {}, 1))
vary("BitShift", lambda draw: (11, _bits(draw), {"direction": draw("LEFT", "RIGHT")}, 1))
vary("Det", lambda draw: (draw(11, 22), [draw.floats(2, *[draw(2, 5)] * 2)], {}, 1))
vary("TfIdfVectorizer", lambda draw: (9, [draw.whole(0, 4, *draw((9,), (2, 9)))], _tokens(draw), 1))
vary(
    "Unique",
    lambda draw: (11, [np.float32(draw.whole(0, 2, 5, 2))], draw.some(axis=draw(0, -1), sorted=0), draw(1, 2, 4)),
)
vary(
    "ReverseSequence",
    lambda draw: (10, [draw.floats(4, 4, 2), draw.whole(1, 5, 4)], draw({}, {"batch_axis": 0, "time_axis": 1}), 1),
)
vary(
    "TensorScatter",
    lambda draw: (
        24,
        [draw.floats(2, 2, 6, 3), draw.floats(2, 2, 2, 3), draw.whole(0, 5, 2)],
        draw.some(mode="circular"),
        1,
    ),
)
vary(
    "MelWeightMatrix",
    lambda draw: (
        17,
        [np.int64(draw(4, 8)), np.int64(draw(32, 400)), np.int64(16000), np.float32(draw(0, 80)), np.float32(7000)],
        {},
        1,
    ),
)
vary(
    "Col2Im",
    lambda draw: (
        18,
        [draw.floats(2, 8, 12), np.int64([5, 6]), np.int64([2, 2])],
        draw({"dilations": [2, 2]}, {"strides": [2, 2], "pads": [1, 0, 2, 0]}),
        1,
    ),
)
vary(
    "DeformConv",
    lambda draw: (
        draw(19, 22),
        [
            draw.floats(2, 4, 4, 4),
            draw.floats(2, 4 // (group := draw(1, 2)), 2, 2),
            draw.floats(2, 8 * (offsets := draw(1, 2)), 3, 3),
            draw.floats(2),
            draw(None, draw.floats(2, 4 * offsets, 3, 3)),
        ],
        {"group": group, "offset_group": offsets}
        | draw({}, {"strides": [2, 2], "pads": [1] * 4}, {"dilations": [2, 2], "pads": [1, 0, 0, 1]}),
        1,
    ),
)
vary(
    "MaxUnpool",
    lambda draw: (
        draw(9, 11),
        [
            draw.floats(1, 2, 2, 2),
            draw.arrays.permutation(32)[:8].reshape(1, 2, 2, 2),
            draw(None, np.int64([1, 2, 5, 5])),
        ],
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        1,
    ),
)
vary(
    "LRN",
    lambda draw: (
        draw(7, 13),
        [draw.floats(2, 7, 3, 3)],
        {"size": draw(1, 3, 5)} | draw.some(alpha=0.3, beta=0.5, bias=2.0),
        1,
    ),
)
vary(
    "Range",
    lambda draw: (
        11,
        [np.float32(draw(0, 0.1, -3)), np.float32(draw(0.3, 0.7, 1, 90)), np.float32(draw(0.1, 0.01, 1))],
        {},
        1,
    ),
)
vary(
    "OneHot",
    lambda draw: (
        draw(9, 11),
        [draw.whole(-6, 6, 2, 3), np.int64(4), draw.floats(2)],
        draw.some(axis=draw(0, 1, 2)),
        1,
    ),
)
vary(
    "CumSum",
    lambda draw: (draw(11, 14), [draw.floats(3, 4), np.int64(draw(0, -1))], draw.some(exclusive=1, reverse=1), 1),
)
vary(
    "Pad",
    lambda draw: (
        draw(11, 19),
        [draw.floats(5, 6), draw.whole(-1, 3, 4)],
        {"mode": draw("constant", "edge", "reflect")},
        1,
    ),
)
vary(
    "Slice",
    lambda draw: (
        draw(10, 13),
        [draw.floats(5), *draw.whole(-8, 8, 2, 1), np.int64([0]), np.int64([draw(1, 2, -1, -2)])],
        {},
        1,
    ),
)
vary(
    "ScatterND",
    lambda draw: (
        18,
        [draw.floats(4, 3), draw.whole(-4, 4, 5, 1), draw.floats(5, 3)],
        {"reduction": draw("add", "mul", "max", "min")},
        1,
    ),
)
vary(
    "GatherND",
    lambda draw: (12, [draw.floats(2, 3, 4, 3), draw.whole(-2, 2, 2, 3, draw(1, 2))], {"batch_dims": draw(0, 1, 2)}, 1),
)
vary("MeanVarianceNormalization", lambda draw: (draw(9, 13), [draw.floats(2, 3, 4, 4)], draw.some(axes=[2, 3]), 1))
vary(
    "GroupNormalization",
    lambda draw: (
        (opset := draw(18, 21)),
        [draw.floats(2, 4, 3), *draw.floats(2, 2 if opset == 18 else 4)],
        {"num_groups": 2},
        1,
    ),
)
vary(
    "LayerNormalization", lambda draw: (17, [draw.floats(2, 4, 9), draw.floats(9)], draw.some(epsilon=0.1), draw(1, 3))
)
vary("Shrink", lambda draw: (draw(9, 20), [draw.floats(9)], draw.some(bias=0.2, lambd=0.7), 1))
vary(
    "Attention",
    lambda draw: (
        draw(23, 24),
        [draw.floats(2, 4, 3, 8), *draw.floats(2, 2, draw(2, 4), 5, 8), draw(None, draw.floats(3, 5))],
        draw.some(is_causal=1, softcap=2.0, scale=0.2),
        1,
    ),
)
vary(
    "Normalizer",
    lambda draw: (1, [draw.floats(6, 3) * np.float32(draw.whole(0, 3, 6, 1))], {"norm": draw("MAX", "L1", "L2")}, 1),
)
vary(
    "Scaler",
    lambda draw: (
        1,
        [draw(draw.floats(6, 3), draw.whole(0, 9, 6, 3))],
        dict(zip(("offset", "scale"), draw.floats(2, draw(1, 3)), strict=True)),
        1,
    ),
)
vary(
    "LabelEncoder",
    lambda draw: (
        2,
        [draw.whole(0, 4, 6)],
        {"keys_int64s": [2, 0]}
        | draw({"values_floats": [0.5, 3.0]}, {"values_int64s": [5, 6]} | draw.some(default_int64=9)),
        1,
    ),
)


def single_node(name, opset, inputs, attributes, outputs):
    """A model whose first input is fed, and whose others are weights."""
    domain = "" if onnx.defs.has(name) else "ai.onnx.ml"
    while inputs[-1] is None:
        inputs = inputs[:-1]
    names = ["" if value is None else f"input{place}" for place, value in enumerate(inputs)]
    settings = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in attributes.items()}
    node = helper.make_node(name, names, [f"output{place}" for place in range(outputs)], domain=domain, **settings)
    weights = [numpy_helper.from_array(np.asarray(value), key) for key, value in zip(names, inputs, strict=True) if key]
    port = helper.make_tensor_value_info(names[0], weights[0].data_type, weights[0].dims)
    graph = helper.make_graph([node], name, [port], [onnx.ValueInfoProto(name=key) for key in node.output], weights[1:])
    opsets = [helper.make_opsetid(*entry) for entry in ({"": 17} | {domain: opset}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def outcome(model, x):
    """One of: agree, differ, refused (by samebits), and not run (by ONNX Runtime)."""
    runtime = _runtime()
    runtime.set_default_logger_severity(4)
    options = runtime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    try:
        served = runtime.InferenceSession(model.SerializeToString(), options).run(None, {"input0": np.asarray(x)})
    except Exception:
        return "not run"
    served, call = [from_array(values) for values in served], Call((from_array(x),), {})
    reference = reference_of(OnnxModule(model), served)
    try:
        truth = reference.truth(call)
    except NoReference:
        return "refused"
    if [values.shape for values in truth.outputs.values()] != [values.shape for values in served]:
        return "differ"
    excess = Envelope(reference, call, truth, 0).settle(dict(zip(truth.outputs, served, strict=True)))
    return "agree" if excess.ratio <= 1 else "differ"


def variation(name, number):
    return VARIATIONS[name](name, Draw(zlib.crc32(f"{name} {number}".encode())))


def main(draws, names):
    total = Counter()
    for name in names or VARIATIONS:
        counts = Counter()
        for number in range(draws):
            opset, inputs, attributes, outputs = variation(name, number)
            counts[found := outcome(single_node(name, opset, inputs, attributes, outputs), inputs[0])] += 1
            if found == "differ":
                shown = {key: value for key, value in attributes.items() if np.size(value) < 7}
                given = [
                    value.tolist() if value is not None and value.size < 5 else np.shape(value) for value in inputs
                ]
                print(f"  {name} {number} differs: opset {opset}, {given}, {shown}, {outputs} outputs")
        print(name, dict(counts))
        total += counts
    print(f"onnxruntime {_runtime().__version__}, {len(names or VARIATIONS)} operators:", dict(total))


if __name__ == "__main__":
    with torch.no_grad():
        main(int(sys.argv[1]) if sys.argv[1:] else 40, sys.argv[2:])
