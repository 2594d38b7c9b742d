"""torchao's quantisers, PyTorch's own dynamic one, and layers written by hand."""

from functools import partial

import torch
from quantised_modules import hand_written, with_torchao

import samebits as sb
from quantisers import Case


def below_the_head(module, name):
    return isinstance(module, torch.nn.Linear) and name != "lm_head"


def quantised(subject, way):
    module = subject.model.module
    if way == "dynamic":
        return torch.ao.quantization.quantize_dynamic(module)
    if way == "by hand":
        return hand_written(module)
    if way.endswith(" in bfloat16"):
        module = sb.load_model(subject.source).module.bfloat16()
    return with_torchao(module, way.removesuffix(" in bfloat16"), filter_fn=below_the_head)


def scales(layer):
    getattr(layer, "weight", layer).scale.mul_(1.25)


def shifted_groups(layer):
    layer.weight.scale = layer.weight.scale.roll(1, 1)


def shifted_rows(layer):
    layer.weight.scale = layer.weight.scale.roll(1, 0)


def zero_point(layer):
    layer.weight.zero_point.add_(1)


def no_bias(layer):
    layer.bias = None


def other_norm(layer):
    layer.weight.data.mul_(1.05)


def build(way, layer, mistake, subject):
    module = quantised(subject, way)
    if mistake:
        mistake(module.get_submodule(layer))
    return sb.Backend.from_callable(module, dtype="int8" if way == "by hand" else None)


def honest(subject, *ways):
    return [Case(subject, f"module {way}", partial(build, way, None, None)) for way in ways]


def planted(subject, way, layers):
    return [
        Case(subject, f"module {way} with {mistake.__name__}", partial(build, way, layer, mistake), layer)
        for mistake, layer in layers.items()
    ]


def distilbert(block, part):
    return f"distilbert.transformer.layer.{block}.{part}"


def smollm2(block, part):
    return f"model.layers.{block}.{part}"


CASES = [
    *honest("resnet", "by hand"),
    *honest("distilbert", "int8", "int8 dynamic", "int4", "int4 dynamic", "fp8", "dynamic", "int8 in bfloat16"),
    *honest("smollm2", "int8", "int8 dynamic", "int4", "fp8", "int4 in bfloat16"),
    *planted("resnet", "by hand", {scales: "layer2.0.conv1"}),
    *planted("distilbert", "int8", {scales: distilbert(1, "attention.q_lin"), shifted_rows: distilbert(3, "ffn.lin1")}),
    *planted("distilbert", "int8 dynamic", {no_bias: distilbert(2, "attention.out_lin")}),
    *planted(
        "distilbert",
        "int4",
        {
            shifted_groups: distilbert(4, "ffn.lin2"),
            zero_point: distilbert(0, "attention.v_lin"),
            other_norm: distilbert(5, "sa_layer_norm"),
        },
    ),
    *planted("distilbert", "fp8", {scales: "pre_classifier"}),
    *planted("smollm2", "int8", {scales: smollm2(7, "self_attn.k_proj")}),
    *planted("smollm2", "int4", {scales: smollm2(14, "mlp.down_proj"), shifted_groups: smollm2(25, "mlp.gate_proj")}),
    *planted("smollm2", "int4 in bfloat16", {scales: smollm2(3, "self_attn.o_proj")}),
]
