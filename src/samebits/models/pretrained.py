"""Fill a Transformers model from its checkpoint, so that no weight is left at random and no tensor goes unused."""

import inspect
import io
import re
from collections.abc import Collection
from contextlib import nullcontext, redirect_stderr
from typing import Any

from torch import nn

from samebits import ambient
from samebits.errors import UsageError, first_few, printable
from samebits.models.heads import Head
from samebits.models.hub import hub_library
from samebits.models.quantised_parts import DEQUANTISED_FROM
from samebits.models.snapshot import Snapshot

_TRAINING_ONLY = re.compile(r"(^|\.)(masked_spec_embed|mask_token|num_batches_tracked)$")
_CONSTANTS = re.compile(r"(^|\.)(position_ids|inv_freq|masked_bias|causal_mask|_float_tensor|(attn|attention)\.bias)$")
"""Buffers that older releases saved, and newer ones compute."""
_PRETRAINING_HEADS = ("pooler", "cls", "lm_head", "lm_predictions", "mask_predictions")
"""Fine-tuned checkpoints often still hold these."""


def listed(names: Collection[str]) -> str:
    return first_few([printable(name) for name in sorted(names)])


def load_whole(snapshot: Snapshot, head: Head, config: Any) -> Any:
    module, unfilled = load_partly(snapshot, head, config)
    if unfilled:
        raise UsageError(
            f"{snapshot.name} has no weights that fit {listed(unfilled.values())}, so {type(module).__name__} "
            "would run on random ones: save the whole model, with its own config.json."
        )
    return module


def load_partly(snapshot: Snapshot, head: Head, config: Any) -> tuple[Any, dict[str, str]]:
    """The model, and the weights that the checkpoint lacks or has in another shape, each with words for a message."""
    declared, quantiser = config.architectures, snapshot.quantiser()
    log = hub_library("transformers", "hf").logging
    # Transformers' own table of these keys would only repeat the refusal, or alarm about harmless ones.
    # compressed-tensors draws progress bars that have no switch.
    bars = redirect_stderr(io.StringIO()) if quantiser else nullcontext()
    with ambient.setting(log.get_verbosity, log.set_verbosity, log.ERROR), bars:
        module, report = snapshot.load(
            head.auto_class,
            snapshot.weight_files(),
            config=config,
            use_safetensors=True,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if quantiser == "compressed-tensors" and not (report["missing_keys"] or report["mismatched_keys"]):
            # Every copy of it would otherwise do this in its first call.
            module.hf_quantizer.compressor.decompress_model(module)
    if quantiser == "fp8":
        setattr(module, DEQUANTISED_FROM, "fp8")
    module.name_or_path = module.config.name_or_path = snapshot.name
    other_head = bool(declared) and type(module).__name__.lower() != declared[0].lower()
    if unused := [key for key in report["unexpected_keys"] if not _is_spare(key, module, other_head)]:
        raise UsageError(
            f"{snapshot.name} holds {listed(unused)}, for which {type(module).__name__} has no place: "
            "correct the architecture or the sizes in its config.json."
        )
    missing = set(report["missing_keys"])
    if head.is_bare and "add_pooling_layer" in inspect.signature(type(module)).parameters:
        missing -= _drop_missing_pooler(module, missing)
    for key in filter(_TRAINING_ONLY.search, missing):
        module.state_dict()[key].zero_()
    unfilled = {key: key for key in missing if not _TRAINING_ONLY.search(key)}
    for key, stored, wanted in report["mismatched_keys"]:
        unfilled[key] = f"{key} (stored as {tuple(stored)}, needed as {tuple(wanted)})"
    return module, unfilled


def _drop_missing_pooler(module: Any, missing: set[str]) -> set[str]:
    """Remove a pooler that was never trained, as `add_pooling_layer=False` does, and name its weights."""
    keys = {key for key in module.state_dict() if key.startswith("pooler.")}
    if not keys or not keys <= missing:
        return set()
    module.pooler = None
    return keys


def _is_spare(key: str, module: Any, other_head: bool) -> bool:
    """Whether the model is the same without this tensor of the checkpoint."""
    if _TRAINING_ONLY.search(key) or _CONSTANTS.search(key):
        return True
    prefix = f"{module.base_model_prefix}."
    part, *rest = key.removeprefix(prefix).split(".")
    owners = [module.base_model] if key.startswith(prefix) else [module, module.base_model]
    if any(isinstance(getattr(owner, part, None), nn.Module) for owner in owners):
        return False
    return (bool(rest) and part in _PRETRAINING_HEADS) or (other_head and not key.startswith(prefix))
