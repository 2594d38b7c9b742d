"""A language model as a function from embeddings to its next token's logits."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from samebits.models.blocks import hidden
from samebits.models.copying import inference_view


class _Tap(nn.Module):
    """A hook that a copy of the model takes along, and that `torch.compile` traces."""

    def __init__(self, whole: bool) -> None:
        super().__init__()
        self.whole, self.seen = whole, torch.empty(0)

    def forward(self, module: nn.Module, args: Any, output: Any) -> None:
        self.seen = hidden(output) if self.whole else hidden(output)[:, -1]


class NextTokenModel(nn.Module):
    """(samples, tokens, width) to `logits`, and each watched part's output under its place in the list.

    Of the parts in `last` it gives the last position only, and of those in `whole`, which follow them, all.
    """

    main_input_name = "embeddings"

    def __init__(
        self, model: nn.Module, last: list[nn.Module] | None = None, whole: list[nn.Module] | None = None
    ) -> None:
        super().__init__()
        names = {part: name for name, part in model.named_modules()}
        self.model, self.training, self.taps = inference_view(model), False, nn.ModuleList()
        for parts in (last, whole):
            for part in parts or ():
                self.taps.append(tap := _Tap(parts is whole))
                self.model.get_submodule(names[part]).register_forward_hook(tap.forward)
        self._keep = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}

    def forward(self, embeddings: Tensor) -> dict[str, Tensor]:
        logits = self.model(inputs_embeds=embeddings, use_cache=False, **self._keep).logits[:, -1]
        return {"logits": logits, **{str(place): tap.seen for place, tap in enumerate(self.taps)}}


def embed(model: Any, tokens: list[int]) -> Tensor:
    """(1, tokens, width)."""
    table = model.get_input_embeddings()
    return table(torch.tensor([tokens], device=table.weight.device)).detach()  # type: ignore[no-any-return]
