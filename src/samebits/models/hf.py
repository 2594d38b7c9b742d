"""Hugging Face models and PEFT adapters, from the Hub or a folder. No pickle is read and no remote code runs."""

import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from samebits.errors import UsageError
from samebits.models.copying import Wrapper, unwrapped
from samebits.models.hub import class_names, hub_library, with_image_processor
from samebits.models.model import Model
from samebits.models.speech import with_feature_extractor
from samebits.models.text import Text

_MERGED = "@merged"
_HEADS = {
    "ForImageClassification": "AutoModelForImageClassification",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
    "ForMaskedLM": "AutoModel",
    "Model": "AutoModel",
}
_ENCODER_DECODER_HEADS = {
    "WhisperForConditionalGeneration": "AutoModelForSpeechSeq2Seq",
    "ForConditionalGeneration": "AutoModelForSeq2SeqLM",
    "MTModel": "AutoModelForSeq2SeqLM",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
}
_ADAPTER_HEADS = {"SEQ_CLS": "AutoModelForSequenceClassification", "FEATURE_EXTRACTION": "AutoModel"}


def is_folder(spec: str) -> bool:
    return any(Path(spec.removesuffix(_MERGED), name).is_file() for name in ("config.json", "adapter_config.json"))


def _file(name: str, file: str) -> Path | None:
    try:
        return Path(hub_library("transformers", "hf").utils.cached_file(name, file))
    except (OSError, TypeError):
        return None


def _settings(name: str, file: str) -> dict[str, Any]:
    return json.loads(found.read_bytes()) if (found := _file(name, file)) else {}


def load_hf(spec: str) -> Model:
    """`hf:NAME` or a folder. An adapter brings its base model, and is merged into it if `@merged` follows."""
    transformers = hub_library("transformers", "hf")
    name = spec.removeprefix("hf:").removesuffix(_MERGED)
    adapter = _settings(name, "adapter_config.json")
    base = adapter.get("base_model_name_or_path") or name
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    architecture = (config.architectures or ["Model"])[0]
    heads = _ENCODER_DECODER_HEADS if config.is_encoder_decoder else _HEADS
    head = next((auto for ending, auto in heads.items() if architecture.endswith(ending)), None)
    if head is None:
        raise UsageError(
            f"samebits has no recipe for {architecture}: build it in a function, and name file.py:function."
        )
    auto = getattr(transformers, _ADAPTER_HEADS.get(adapter.get("task_type", ""), head))
    module = auto.from_pretrained(base, trust_remote_code=False, use_safetensors=True)
    if adapter:
        module = _adapted(module, name, spec.endswith(_MERGED))
    elif spec.endswith(_MERGED):
        raise UsageError(f"{name} is not an adapter: drop {_MERGED}.")
    if head == "AutoModelForSpeechSeq2Seq":
        return with_feature_extractor(module.eval(), base, spec)
    classifies = head == "AutoModelForImageClassification"
    if classifies or (module.main_input_name == "pixel_values" and _file(base, "preprocessor_config.json")):
        return with_image_processor(module.eval(), base, spec, classifies)
    model = Model(module.eval(), spec, spec)
    home = next(
        (each for each in (name, base) if _file(each, "tokenizer.json") or _file(each, "tokenizer_config.json")), None
    )
    if home is None:
        return model
    pooling = _settings(name, "1_Pooling/config.json") if head == "AutoModel" else {}
    kind = (
        "first"
        if pooling.get("pooling_mode_cls_token")
        else "last"
        if pooling.get("pooling_mode_lasttoken")
        else "mean"
    )
    return with_tokenizer(model, transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False), kind)


def _adapted(module: Any, name: str, merge: bool) -> Any:
    if _file(name, "adapter_model.safetensors") is None:
        raise UsageError(f"{name} has no adapter_model.safetensors: convert its weights, as pickles are not read.")
    adapted = hub_library("peft", "hf").PeftModel.from_pretrained(module, name)
    if adapted.active_peft_config.is_prompt_learning:
        raise UsageError(f"{name} adds virtual tokens, which samebits cannot drive: use a LoRA-like adapter.")
    return adapted.merge_and_unload() if merge else adapted.get_base_model()


def with_tokenizer(model: Model, tokenizer: Any, pooling: Any = "mean") -> Model:
    module: Any = unwrapped(model.module)
    module = module.get_base_model() if hasattr(module, "get_base_model") else module
    if not hasattr(module, "config"):
        raise UsageError(f"{model.name} is not a Hugging Face model: give it token tensors, without a tokenizer.")
    classifies = any(each.__name__.endswith("ForSequenceClassification") for each in type(module).__mro__)
    generates = module.can_generate()
    stops = module.generation_config.eos_token_id if generates else None
    replies = generates and module.config.is_encoder_decoder
    if replies and not isinstance(module.generation_config.decoder_start_token_id, int):
        raise UsageError(f"{model.name} has no token to start its reply: set generation_config.decoder_start_token_id.")
    positions = getattr(module.config.get_text_config(), "max_position_embeddings", None) or 2**31
    text = Text(
        "causal" if generates else "classifier" if classifies else "embedding",
        tokenizer,
        # An encoder's tokenizer knows of positions that the model reserves. A causal one's limit is only advice.
        positions if generates else min(positions, tokenizer.model_max_length),
        tuple(inspect.signature(module.forward).parameters),
        tuple(stops) if isinstance(stops, list) else () if stops is None else (stops,),
        pooling,
        module.generation_config.decoder_start_token_id if replies else None,
    )
    served = model.module if isinstance(model.module, Wrapper) else module
    return replace(model, module=served, text=text, classes=class_names(module.config) if classifies else ())
