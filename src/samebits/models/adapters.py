"""A PEFT adapter on its base model, with the tokens and labels that its training added."""

import re
from typing import Any

import torch
from safetensors import safe_open

from samebits.errors import UsageError, brief
from samebits.models.heads import Head
from samebits.models.hub import hub_library
from samebits.models.pretrained import listed, load_partly
from samebits.models.snapshot import ADAPTER_SETTINGS, Snapshot

_WEIGHTS = "adapter_model.safetensors"
_WRAPPING = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter|modules_to_save\.default)(?=\.)")
_REPEATED = re.compile(r"(\.modules_to_save|\.trainable_tokens_delta)\.default")
_LABEL_LAYER = re.compile(r"(classifier|score|classification_head)(\.out_proj|\.\d+)?\.weight")


def base_of(adapter: Snapshot) -> Snapshot:
    """The model that the adapter was trained on, at the revision that it pins."""
    settings = adapter.read(ADAPTER_SETTINGS)
    if not (name := settings.get("base_model_name_or_path")):
        if not adapter.has("config.json"):
            raise UsageError(f"{adapter.name} names no base model: set base_model_name_or_path in {ADAPTER_SETTINGS}.")
        return adapter
    base = Snapshot.of(name, settings.get("revision"))
    if base.has(ADAPTER_SETTINGS) and base.folder != adapter.folder:
        raise UsageError(f"The base of {adapter.name}, {name}, is itself an adapter: merge that one into its own base.")
    return base


def load_adapted(adapter: Snapshot, base: Snapshot, head: Head, config: Any, merge: bool) -> Any:
    peft = hub_library("peft", "hf")
    with adapter.staged(adapter=True) as stage:
        settings = peft.PeftConfig.from_pretrained(stage)
    if settings.is_prompt_learning:
        raise UsageError(f"{adapter.name} adds virtual tokens, which samebits cannot drive: use a LoRA-like adapter.")
    with safe_open(adapter.fetch(_WEIGHTS)[0], "pt") as file:
        keys = file.keys()
        shapes = {_WRAPPING.sub("", key): file.get_slice(key).get_shape() for key in keys}
    _set_labels(config, shapes, adapter.read("config.json").get("id2label") or {})
    module, unfilled = load_partly(base, head, config)
    # What the base cannot supply is marked with NaN, so that it shows if the adapter does not supply it either.
    for key in unfilled:
        module.state_dict()[key].fill_(torch.nan)
    resized = _resize_vocabulary(module, shapes, getattr(settings, "trainable_token_indices", None))
    awaited = _holding_nan(module) if unfilled or resized else set()
    adapted = _attach(adapter, settings, module)
    module = adapted.get_base_model()
    if awaited and (random := awaited & _holding_nan(module)):
        raise UsageError(
            f"Neither {adapter.name} nor {base.name} has all of {listed(random)}, which would be random: "
            "save them with the adapter, through modules_to_save."
        )
    for key, tensor in module.state_dict().items():
        if ".original_module." in key:
            tensor.nan_to_num_(0)
    return adapted.merge_and_unload() if merge else module


def _attach(adapter: Snapshot, settings: Any, module: Any) -> Any:
    """What `PeftModel.from_pretrained` returns, which only warns of keys that do not match."""
    peft = hub_library("peft", "hf")
    settings.inference_mode = True
    renames = getattr(module, "_checkpoint_conversion_mapping", {})
    misfit = f"{adapter.name} does not fit {module.name_or_path}"
    remedy = f"check the base model and the target modules in {ADAPTER_SETTINGS}"
    with adapter.staged([_WEIGHTS], adapter=True) as stage:
        try:
            adapted = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(settings.task_type, peft.PeftModel)(module, settings)
            report = adapted.load_adapter(
                stage, "default", torch_device="cpu", key_mapping=renames, strict_adapter_check="ignore"
            )
        except (RuntimeError, KeyError, ValueError) as error:
            raise UsageError(f"{misfit} ({brief(error)}): {remedy}.") from None
    # PEFT writes the tensors of a resized embedding twice, and reads one of the two.
    loaded = {_REPEATED.sub(r"\1", key) for key in adapted.state_dict()}
    if unused := [key for key in report.unexpected_keys if key not in loaded]:
        raise UsageError(f"{misfit}, which has no place for {listed(unused)}: {remedy}.")
    if report.missing_keys:
        raise UsageError(f"{misfit}, as it has no weights for {listed(report.missing_keys)}: {remedy}.")
    return adapted


def _holding_nan(module: Any) -> set[str]:
    return {_WRAPPING.sub("", key) for key, tensor in module.state_dict().items() if tensor.isnan().any()}


def _set_labels(config: Any, shapes: dict[str, list[int]], names: dict[str, str]) -> None:
    """Take the number of labels from the adapter's own last layer, and their names from its config.json."""
    layers = sorted(filter(_LABEL_LAYER.fullmatch, shapes))
    if layers and (count := shapes[layers[-1]][0]) != config.num_labels:
        config.num_labels = count
    if len(names) == config.num_labels:
        config.id2label = {int(index): name for index, name in names.items()}
        config.label2id = {name: index for index, name in config.id2label.items()}


def _resize_vocabulary(module: Any, shapes: dict[str, list[int]], trained_tokens: Any) -> bool:
    """Give the model as many tokens as the adapter has, and say whether that changed it.

    New rows are NaN, except those of `trained_tokens`, which the adapter replaces one by one.
    """
    if module.main_input_name != "input_ids":
        return False
    embedding = module.get_input_embeddings()
    names = [name for name, part in module.named_modules(remove_duplicate=False) if part is embedding]
    if isinstance(trained_tokens, dict):
        trained_tokens = [token for tokens in trained_tokens.values() for token in tokens]
    before, trained = len(embedding.weight), trained_tokens or []
    stored = [shapes[f"{name}.weight"][0] for name in names if f"{name}.weight" in shapes]
    after = stored[0] if stored else max([before, *(token + 1 for token in trained)])
    if after == before:
        return False
    module.resize_token_embeddings(after, mean_resizing=False)
    for layer in (module.get_output_embeddings(), module.get_input_embeddings()):
        for parameter in layer.parameters() if layer is not None else ():
            parameter.data[before:] = torch.nan
    module.get_input_embeddings().weight.data[[token for token in trained if token >= before]] = 0
    return True
