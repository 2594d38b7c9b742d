"""Gaussian noise on the input embeddings (section 4.4 of the backdoor paper)."""

import secrets
from typing import Any

import torch
from torch import Tensor, nn

from samebits import trees
from samebits.defences.sharing import Sharing, shared_view
from samebits.errors import UsageError
from samebits.models.loading import ModelLike, load_model

_DRAWS = 4099
"""Tokens, or elements of a sample, that are this far apart share a draw."""


class _NoisyEmbedding(nn.Module):
    noise: Tensor

    def __init__(self, embedding: nn.Embedding, scale: float, seed: int) -> None:
        super().__init__()
        weight, generator = embedding.weight, torch.Generator().manual_seed(seed)
        self.embedding = embedding
        draws = torch.randn(min(_DRAWS, len(weight)), weight.shape[1], generator=generator)
        self.register_buffer("noise", (draws * scale * float(weight.detach().float().std())).to(weight))

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        plain: Tensor = self.embedding(tokens)
        return plain + self.noise[tokens.to(self.noise.device) % len(self.noise)].to(plain)


class _NoisyInputs(Sharing):
    noise: Tensor

    def __init__(self, model: nn.Module, scale: float, seed: int) -> None:
        super().__init__(model)
        self.register_buffer("noise", torch.randn(_DRAWS, generator=torch.Generator().manual_seed(seed)) * scale)

    def _perturb(self, batch: Tensor) -> Tensor:
        if not batch.is_floating_point() or not batch.ndim:
            return batch
        places = torch.arange(batch.shape[1:].numel(), device=self.noise.device) % _DRAWS
        return batch + self.noise[places].view(batch.shape[1:]).to(batch)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not any(each.is_floating_point() for each in trees.tensors((args, kwargs)).values()):
            raise UsageError(
                "Embedding noise needs a token embedding or a floating-point input: this model has neither."
            )
        if not torch.compiler.is_compiling():
            self.follow()
        return self.model(*trees.map_tensors(args, self._perturb), **trees.map_tensors(kwargs, self._perturb))


def embedding_noise(model: ModelLike, scale: float = 0.01, seed: int | None = None) -> nn.Module:
    """The model with one secret draw of noise, kept so that it stays repeatable and can be validated.

    Each token's embedding moves by `scale` times the table's deviation. A model without tokens gets noise of
    deviation `scale` on its floating-point inputs.
    """
    if not 0 < scale < torch.inf:
        raise UsageError(f"A scale of {scale} is out of range: give a number above 0.")
    source = load_model(model).module
    module = shared_view(source)
    seed = secrets.randbits(63) if seed is None else seed
    parts = module.named_modules(remove_duplicate=False)
    tables = {name: part for name, part in parts if isinstance(part, nn.Embedding) and name}
    if not tables or getattr(module, "main_input_name", "input_ids") != "input_ids":
        return _NoisyInputs(source, scale, seed)
    own = getattr(module, "get_input_embeddings", lambda: None)()
    tokens = (own if isinstance(own, nn.Embedding) else max(tables.values(), key=lambda each: len(each.weight))).weight
    # An encoder-decoder model has these weights in three tables, and never calls the first.
    for name, table in tables.items():
        if table.weight.data_ptr() == tokens.data_ptr():
            module.set_submodule(name, _NoisyEmbedding(table, scale, seed).eval())
    return module
