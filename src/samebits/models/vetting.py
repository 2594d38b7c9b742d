"""What the settings files of an untrusted Hugging Face model may ask for, checked before a library reads them."""

import importlib.util
import re
from pathlib import PurePosixPath
from typing import Any

from samebits.errors import UsageError, printable
from samebits.models.quantised_settings import vetted_quantisation

OWN_FUNCTION = "if you trust it, build the model in a function and name file.py:function"

_REFUSED = {
    "kernel_config": "kernels from the Hub",
    "custom_generate": "a decoding loop from the Hub",
    "megatron_config": "a Python module of its choice",
    "audio_tokenizer": "another model",
    "checkpoint_path": "weights from another file",
    "pretrained_cfg_overlay": "weights from another file",
    "gguf_file": "weights from another file",
    "configuration_files": "another configuration file",
    "fast_tokenizer_files": "another tokenizer file",
    "init_inputs": "files of its choice",
}
_IMPLEMENTATION = re.compile(r"(attn|attention|experts)_implementation(_internal)?$")
_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
_LOCATION = re.compile(r".*_(file|path|dir|spm)|vocab|merges")
"""Where a file lay on the author's machine. The file of that kind in the model's own folder is read instead."""
_LOADER_OPTIONS = ("auto_map", "trust_remote_code", "local_files_only", "use_pretrained_backbone")
_CLASS_KEYS = ("tokenizer_class", "image_processor_type", "feature_extractor_type", "processor_class")
_DATA = ("label2id", "id2label", "rank_pattern", "alpha_pattern")
"""Their keys are the author's words, not settings."""


def require_inside(file: object, source: str) -> str:
    """A path that `source` gives, if it stays in the model's folder."""
    if not isinstance(file, str) or PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise UsageError(f"{source} names {file!r}, which is outside the model's folder: move it inside.")
    return file


def require_safetensors(file: object, source: str) -> str:
    if not (name := require_inside(file, source)).endswith(".safetensors"):
        raise UsageError(f"{source} names {file!r}: convert the weights to safetensors, as pickles are not read.")
    return name


def vetted(settings: Any, source: str, transformers: Any) -> Any:
    """A copy of parsed JSON that asks, at any depth, for no code, no download and no file outside the folder."""
    if isinstance(settings, list):
        return [vetted(item, source, transformers) for item in settings]
    if not isinstance(settings, dict):
        return settings
    if settings.get("quantization_config"):
        settings = settings | {"quantization_config": vetted_quantisation(settings["quantization_config"], source)}
    for key, value in settings.items():
        if request := _request(key, value, settings, transformers):
            raise UsageError(
                f"{source} asks for {request} ({printable(key)}: {value!r:.80}), "
                f"and a Hugging Face model is not trusted with that: {OWN_FUNCTION}."
            )
    return {
        key: value if key in _DATA else vetted(value, source, transformers)
        for key, value in _with_timm_backbone(settings).items()
        if not _is_leftover(key, value)
    }


def _request(key: str, value: Any, settings: dict[str, Any], transformers: Any) -> str | None:
    """What the setting asks for, if that is forbidden."""
    if not value:
        return None
    if _IMPLEMENTATION.search(key):
        names = value.values() if isinstance(value, dict) else [value]
        # Transformers ignores the spelling with an underscore, which older releases saved.
        harmless = all(_is_installed(name) or (key.startswith("_") and str(name).isidentifier()) for name in names)
        return None if harmless else "a kernel that would be downloaded from the Hub"
    if key == "auto_map":
        return None if _has_native_class(settings, transformers) else "its own Python code"
    if key == "peft_type":
        return "other adapters" if value == "XLORA" else None
    names_network = key == "architecture" or (key == "backbone" and not settings.get("backbone_config"))
    if names_network and isinstance(value, str) and re.search("[/:]", value):
        return "another model"
    return _REFUSED.get(key)


def _is_installed(implementation: object) -> bool:
    if implementation == "flash_attention_2":
        return importlib.util.find_spec("flash_attn") is not None
    return implementation in _BUILT_IN


def _has_native_class(settings: dict[str, Any], transformers: Any) -> bool:
    if "model_type" in settings:
        return settings["model_type"] in transformers.CONFIG_MAPPING
    name = next((settings[key] for key in _CLASS_KEYS if settings.get(key)), None)
    return isinstance(name, str) and hasattr(transformers, name.removesuffix("Fast"))


def _is_leftover(key: str, value: Any) -> bool:
    """Whether the setting only records how and where its author loaded the model."""
    if key in _LOADER_OPTIONS or (key.startswith("_") and _IMPLEMENTATION.search(key)):
        return True
    return isinstance(value, str) and _LOCATION.fullmatch(key) is not None


def _with_timm_backbone(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell out a timm backbone that has options, or Transformers would first look its name up on the Hub."""
    name, options = settings.get("backbone"), settings.get("backbone_kwargs")
    if not (name and options) or settings.get("backbone_config"):
        return settings
    backbone = {"model_type": "timm_backbone", "backbone": name} | options
    return settings | {"backbone": None, "backbone_kwargs": None, "backbone_config": backbone}
