"""Quantise modules and checkpoints with the real libraries."""

import copy

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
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
