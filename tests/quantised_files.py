"""Small models, quantised by ONNX Runtime's own tools."""

import logging
import warnings

import onnx
import torch
from torch import nn


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU6(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        self.head = nn.Linear(16, 10)
        for norm in (self.stem[1], self.block[1]):
            norm.weight.data.uniform_(1, 4), norm.bias.data.normal_(), norm.running_mean.normal_(0, 0.1)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).relu().mean((2, 3)))


class Textual(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.up, self.down, self.head = nn.Linear(64, 128), nn.Linear(128, 64), nn.Linear(64, 32)
        self.norm.weight.data.uniform_(0.5, 2), self.norm.bias.data.normal_(0, 0.1)

    def forward(self, x):
        x = self.table(x)
        return self.head(x + self.down(self.up(self.norm(x)).tanh()))


def subject(kind):
    """A model and its inputs."""
    torch.manual_seed(0)
    if kind is Convolutional:
        return kind().eval(), torch.randn(32, 3, 12, 12) + torch.randn(32, 3, 1, 1)
    return kind().eval(), torch.randint(50, (32, 6))


def exported(module, x, file):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (x,), file, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False, opset_version=17
        )
    return file


def quantised(source, way, x=None, **settings):
    """The file beside `source`, quantised in one of the ways: QDQ, QOperator, dynamic or nbits."""
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.feeds, None)

    file = source.with_name(f"{way}-{len(list(source.parent.iterdir()))}.onnx")
    logging.disable(logging.WARNING)
    try:
        if way == "dynamic":
            quantization.quantize_dynamic(source, file, **{"weight_type": quantization.QuantType.QUInt8} | settings)
        elif way == "nbits":
            quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, **settings)
            quantiser.process()
            onnx.save(quantiser.model.model, file)
        else:
            types = dict.fromkeys(
                ["activation_type", "weight_type"] * (way == "QOperator"), quantization.QuantType.QUInt8
            )
            quantization.quantize_static(source, file, Reader(), quantization.QuantFormat[way], **types | settings)
    finally:
        logging.disable(logging.NOTSET)
    return file
