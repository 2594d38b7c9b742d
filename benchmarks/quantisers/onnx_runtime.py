"""ONNX Runtime's quantisers. Weights are unsigned or of a reduced range, since others saturate on CPUs without VNNI."""

from functools import partial

import onnx
import quantised_mistakes as mistakes
import torch
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from onnxruntime.quantization import matmul_nbits_quantizer as nbits

from quantisers import Case

UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
PER_CHANNEL = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
PRODUCTS = {"op_types_to_quantize": ["MatMul"], "extra_options": {"MatMulConstBOnly": True}}
MEAN, SPREAD = (torch.tensor(values).view(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds, change):
        self.feeds = ({name: change(tensor).numpy() for name, tensor in feed.items()} for feed in feeds)

    def get_next(self):
        return next(self.feeds, None)


def static(subject, file, change=lambda tensor: tensor, samples=16, **settings):
    quantization.quantize_static(subject.onnx, file, Feeds(subject.calibration[:samples], change), **settings)


def dynamic(subject, file, **settings):
    quantization.quantize_dynamic(subject.onnx, file, **{"weight_type": QuantType.QUInt8} | settings)


def fused(subject, file):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(subject.onnx), opt_level=0).save_model_to_file(str(file))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(file, file, weight_type=QuantType.QUInt8, extra_options=options)


def blockwise(subject, file, **settings):
    quantiser = nbits.MatMulNBitsQuantizer(onnx.load(subject.onnx), **{"block_size": 32} | settings)
    quantiser.process()
    onnx.save(quantiser.model.model, file)


WAYS = {
    "QDQ": partial(static, **UNSIGNED),
    "QDQ per channel": partial(static, **PER_CHANNEL),
    "QDQ symmetric": partial(static, reduce_range=True, extra_options={"ActivationSymmetric": True}),
    "QDQ percentile": partial(static, samples=4, calibrate_method=CalibrationMethod.Percentile, **PER_CHANNEL),
    "QDQ entropy": partial(static, samples=4, calibrate_method=CalibrationMethod.Entropy, **PER_CHANNEL),
    "QDQ products": partial(static, **PER_CHANNEL, **PRODUCTS),
    "QOperator": partial(static, quant_format=QuantFormat.QOperator, **PER_CHANNEL),
    "QOperator products": partial(static, quant_format=QuantFormat.QOperator, **UNSIGNED, **PRODUCTS),
    "dynamic": dynamic,
    "dynamic per channel": partial(dynamic, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8),
    "dynamic fused": fused,
    "int4": blockwise,
    "int4 symmetric": partial(blockwise, is_symmetric=True, block_size=128, accuracy_level=4),
    "int4 tables": partial(blockwise, op_types_to_quantize=("MatMul", "Gather")),
    "int4 HQQ": partial(blockwise, algo_config=nbits.HQQWeightOnlyQuantConfig(block_size=64)),
    "int8 blocks": partial(blockwise, bits=8),
    "QDQ on pixels to 1": partial(static, change=lambda x: x * SPREAD + MEAN, **PER_CHANNEL),
    "QDQ on pixels to 255": partial(static, change=lambda x: 255 * (x * SPREAD + MEAN), **PER_CHANNEL),
    "QDQ on inputs divided twice": partial(static, change=lambda x: x / 255, **UNSIGNED),
}


def quantised(subject, way):
    if not (file := subject.folder / f"{subject.name} {way}.onnx").exists():
        WAYS[way](subject, file)
    return file


def as_made(way, subject):
    return f"onnxruntime:file={quantised(subject, way)},threads=1"


def with_mistake(way, layer, mistake, subject):
    file = mistakes.planted(quantised(subject, way), layer, mistake, subject.folder / f"{subject.name} planted.onnx")
    return f"onnxruntime:file={file},threads=1"


def honest(subject, *ways):
    return [Case(subject, f"ORT {way}", partial(as_made, way)) for way in ways]


def planted(subject, way, layers):
    return [
        Case(subject, f"ORT {way} with {mistake.__name__}", partial(with_mistake, way, layer, mistake), layer)
        for mistake, layer in layers.items()
    ]


def resnet(stage, block, number):
    return f"/layer{stage}/layer{stage}.{block}/conv{number}/Conv"


def minilm(block, part):
    return f"/inner/encoder/layer.{block}/{part}/MatMul"


def distilbert(block, part):
    return f"/inner/distilbert/transformer/layer.{block}/{part}/MatMul"


def smollm2(block, part):
    return f"/inner/model/layers.{block}/{part}/MatMul"


CASES = [
    *honest("resnet", "QDQ", "QDQ per channel", "QDQ symmetric", "QDQ percentile", "QDQ entropy"),
    *honest("resnet", "QOperator", "dynamic"),
    *honest("minilm", "dynamic", "dynamic per channel", "dynamic fused", "QDQ products", "QOperator products"),
    *honest("minilm", "int4", "int4 symmetric", "int4 tables", "int4 HQQ", "int8 blocks"),
    *honest("distilbert", "dynamic", "dynamic per channel", "QDQ products", "int4"),
    *honest("smollm2", "int4", "int8 blocks"),
    *planted(
        "resnet",
        "QDQ per channel",
        {
            mistakes.scales: resnet(2, 0, 1),
            mistakes.small_scales: resnet(4, 1, 2),
            mistakes.shifted_scales: resnet(3, 1, 1),
            mistakes.one_scale: resnet(1, 1, 2),
            mistakes.no_bias: resnet(3, 0, 2),
            mistakes.zero_bias: "/fc/Gemm",
            mistakes.narrow_output: resnet(2, 1, 2),
        },
    ),
    *planted("resnet", "QDQ", {mistakes.scales: "/conv1/Conv", mistakes.zero_point: resnet(1, 0, 1)}),
    *planted("resnet", "QOperator", {mistakes.scales: resnet(3, 0, 1), mistakes.no_bias: resnet(4, 0, 1)}),
    *planted("resnet", "dynamic", {mistakes.zero_point: resnet(2, 1, 1)}),
    *(Case("resnet", f"ORT {way}", partial(as_made, way), "the input x") for way in WAYS if " on " in way),
    *planted(
        "minilm",
        "dynamic",
        {
            mistakes.scales: minilm(2, "attention/self/query"),
            mistakes.small_scales: minilm(5, "output/dense"),
            mistakes.zero_point: minilm(0, "intermediate/dense"),
            mistakes.no_bias: minilm(3, "attention/output/dense"),
            mistakes.zero_bias: minilm(4, "intermediate/dense"),
        },
    ),
    *planted(
        "minilm",
        "int4",
        {
            mistakes.scales: minilm(1, "attention/self/key"),
            mistakes.shifted_scales: minilm(3, "output/dense"),
            mistakes.zero_point: minilm(4, "attention/self/value"),
            mistakes.no_bias: minilm(2, "attention/self/value"),
        },
    ),
    *planted("minilm", "QDQ products", {mistakes.narrow_output: minilm(1, "attention/self/query")}),
    *planted("minilm", "dynamic per channel", {mistakes.shifted_scales: minilm(2, "attention/output/dense")}),
    *planted(
        "distilbert",
        "dynamic",
        {mistakes.scales: distilbert(0, "attention/k_lin"), mistakes.no_bias: distilbert(4, "ffn/lin1")},
    ),
    *planted(
        "distilbert",
        "int4",
        {mistakes.shifted_scales: distilbert(2, "ffn/lin2"), mistakes.zero_point: distilbert(5, "attention/out_lin")},
    ),
    *planted(
        "smollm2",
        "int4",
        {mistakes.scales: smollm2(14, "mlp/down_proj"), mistakes.shifted_scales: smollm2(20, "self_attn/q_proj")},
    ),
]
