"""Quantise modules and checkpoints with the real libraries."""

import copy
import json
import shutil
from functools import partial

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch import nn
from torchao import quantization as ao

TORCHAO = {
    "int8": ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "int8 dynamic": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    "int4 dynamic": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "fp8": ao.Float8WeightOnlyConfig(set_inductor_config=False),
}
COMPRESSED = {"int8 W8A8": "W8A8", "int4 W4A16": "W4A16", "fp8 FP8_DYNAMIC": "FP8_DYNAMIC"}
"""In both tables, a name's first word is its format."""


def with_torchao(module, config, **options):
    twin = copy.deepcopy(module)
    ao.quantize_(twin, TORCHAO[config] if isinstance(config, str) else config, **options)
    return twin


def save_quantised(source, way, **options):
    """Quantise the language model in the folder `source`, and return the folder of the result."""
    folder, load = source.with_name(way.replace(" ", "-")), transformers.AutoModelForCausalLM.from_pretrained
    if way in TORCHAO:
        load(source, quantization_config=transformers.TorchAoConfig(TORCHAO[way])).save_pretrained(folder, **options)
        return folder
    if way == "fp8 blocks":
        return _save_fp8_blocks(source, folder)
    model, scheme = load(source), preset_name_to_scheme(COMPRESSED[way], ["Linear"])
    scheme.weights.group_size = scheme.weights.group_size and 16
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in (part for part in model.modules() if hasattr(part, "weight_scale")):
        groups = layer.weight.detach().view(*layer.weight_scale.shape, -1)
        layer.weight_scale.data = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(folder)
    return folder


def _save_fp8_blocks(source, folder):
    """Transformers' own fp8 format, which it writes only on a GPU."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    stored, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    for key in [key for key in stored if key.endswith("proj.weight")]:
        blocks = stored[key].float().unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        stored[key] = (blocks / scale).reshape(stored[key].shape).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = scale[:, 0, :, 0].contiguous()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 16), modules_to_not_convert=["lm_head"])
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings.to_dict()}))
    return folder


def rounded(values, bits=8, group=None):
    """Symmetric levels and their scales, for each row or for each `group` of a row."""
    groups = values.detach().reshape(len(values), -1, group or values[0].numel())
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    return (groups / scale).round().to(torch.int8), scale


class HandWritten(nn.Module):
    """A user's own quantised layer. `activations` is a static scale, or "dynamic"."""

    def __init__(self, layer, bits=8, group=None, activations=None):
        super().__init__()
        levels, scale = rounded(layer.weight, bits, group)
        self.register_buffer("levels", levels)
        self.register_buffer("scale", scale)
        self.shape, self.activations, self.offset = layer.weight.shape, activations, getattr(layer, "bias", None)
        self.operation = {nn.Linear: nn.functional.linear, nn.Embedding: lambda x, table, _: table[x]}.get(type(layer))
        if self.operation is None:
            self.operation = partial(
                nn.functional.conv2d, stride=layer.stride, padding=layer.padding, groups=layer.groups
            )

    def forward(self, x):
        if self.activations and x.is_floating_point():
            step = x.abs().max().clamp(min=1e-9) / 127 if self.activations == "dynamic" else self.activations
            x = (x / step).round().clamp(-127, 127) * step
        return self.operation(x, (self.levels * self.scale).view(self.shape), self.offset)


def hand_written(module, **options):
    twin = copy.deepcopy(module)
    for name, part in list(twin.named_modules()):
        if isinstance(part, nn.Linear | nn.Conv2d | nn.Embedding):
            twin.set_submodule(name, HandWritten(part, **options))
    return twin
