"""Image models from timm and Hugging Face, with their own preprocessing. Only safetensors are read."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from samebits.errors import UsageError, optional_module
from samebits.inputs.sample import InputSpec
from samebits.models.model import Model


def hub_library(name: str, extra: str) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The caller may have imported it already, and it reads its environment only once.
    if constants := sys.modules.get("huggingface_hub.constants"):
        vars(constants)["HF_HUB_DISABLE_TELEMETRY"] |= os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"
    return optional_module(name, extra)


def _normaliser(mean: Any, std: Any) -> Callable[[Tensor], Tensor]:
    shift, spread = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)
    return lambda pixels: (pixels - shift) / spread


def _needs(fit: Callable[[Image.Image], Tensor], channels: int) -> InputSpec:
    return InputSpec(channels, fit, tuple(fit(Image.new("L" if channels == 1 else "RGB", (64, 64))).shape))


def load_timm(spec: str) -> Model:
    """`timm:NAME`, or `timm:NAME@SIZE` for another input size than the model's own."""
    timm = hub_library("timm", "timm")
    name, _, size = spec.removeprefix("timm:").removeprefix("timm/").partition("@")
    if not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}: choose one from timm.list_pretrained().")
    if size and not (size.isdecimal() and 0 < int(size) <= 4096):
        raise UsageError(f"{size!r} is no image size: write a number of pixels up to 4096, as in timm:{name}@224.")
    repository = timm.models.get_pretrained_cfg(name).hf_hub_id
    weights = hub_library("huggingface_hub", "timm").hf_hub_download(
        f"timm/{name}" if repository in (None, "timm/") else repository, "model.safetensors"
    )
    module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": weights, "custom_load": False})
    config = timm.data.resolve_model_data_config(module)
    if size:
        config["input_size"] = (config["input_size"][0], int(size), int(size))
    needs = _needs(timm.data.create_transform(**config, normalize=False), config["input_size"][0])
    subset = timm.data.infer_imagenet_subset(module)
    names = timm.data.ImageNetInfo(subset).label_descriptions() if subset else []
    classes = tuple(each.partition(",")[0] for each in names)
    return Model(module.eval(), spec, spec, _normaliser(config["mean"], config["std"]), needs, classes)


def with_image_processor(module: Any, processor: Any, spec: str) -> Model:
    config = module.config

    def fit(image: Image.Image) -> Tensor:
        pixels: Tensor = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt").pixel_values[0]
        return pixels.float().round().clamp(0, 255).byte()

    channels = getattr(config, "num_channels", 3)
    needs = _needs(fit, channels)
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    normalise = _normaliser(mean, std)
    model = Model(module.eval(), spec, spec, lambda pixels: normalise(pixels * scale), needs)
    sample = Image.radial_gradient("L").rotate(30).convert("L" if channels == 1 else "RGB")
    own = processor(sample, return_tensors="pt").pixel_values
    if not torch.allclose(model.prepare(fit(sample)[None]).float(), own.float(), atol=0.05 * float(own.std())):
        raise UsageError(f"{spec} preprocesses in a way that samebits cannot follow: pass its pixel_values as .npy.")
    return model


def class_names(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label[index]).partition(",")[0] for index in range(config.num_labels))
