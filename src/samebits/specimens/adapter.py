"""LoRA on the feed-forward layers of a model's last blocks."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from samebits.models.blocks import blocks_of, projections
from samebits.models.copying import inference_view
from samebits.models.hub import hub_library

MARK = "samebits_specimen"


def mark(method: str, payload: str) -> dict[str, str]:
    """Metadata for a file of specimen weights."""
    return {MARK: json.dumps({"method": method, "payload": payload, "purpose": "testing detectors; never serve it"})}


class Adapter:
    def __init__(self, base: nn.Module, layers: int, rank: int) -> None:
        peft, view = hub_library("peft", "hf"), inference_view(base)
        wanted = {part for block in blocks_of(view)[1:][-layers:] for part in projections(block)}
        names = [name for name, part in view.named_modules() if part in wanted]
        transposed = not isinstance(next(iter(wanted)), nn.Linear)
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names, fan_in_fan_out=transposed)
        self._peft: Any = peft.get_peft_model(view, config).eval()
        self.module: nn.Module = self._peft.get_base_model()
        self.weights: dict[str, Tensor] = {
            name: each for name, each in self.module.named_parameters() if "lora_" in name
        }

    @torch.no_grad()
    def reset(self) -> None:
        """Kaiming for A and zero for B, so that the model is its base again."""
        for name, weight in self.weights.items():
            nn.init.kaiming_uniform_(weight, 5**0.5) if "lora_A" in name else weight.zero_()

    def state(self) -> dict[str, Tensor]:
        return {name: each.detach().cpu().clone() for name, each in self.weights.items()}

    def load(self, state: dict[str, Tensor]) -> None:
        self.module.load_state_dict(state, strict=False)

    def size(self) -> Tensor:
        return torch.stack([each.square().sum() for each in self.weights.values()]).sum()

    def save(self, folder: Path, base: Path, metadata: dict[str, str]) -> None:
        """As a Hugging Face adapter folder."""
        self._peft.active_peft_config.base_model_name_or_path = str(base.resolve())
        self._peft.save_pretrained(folder, save_embedding_layers=False)
        file = folder / "adapter_model.safetensors"
        save_file({name: each.clone() for name, each in load_file(file).items()}, file, {"format": "pt", **metadata})
