"""Gaussian noise on the input embeddings (section 4.4 of the backdoor paper)."""

import secrets
from typing import Any

import torch
from torch import Tensor, nn

from samebits import trees
from samebits.defences.sharing import Sharing, keeping_input_gradients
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
        return plain + self.noise[tokens % len(self.noise)]


def _embeddings(model: nn.Module) -> dict[str, nn.Embedding]:
    parts = model.named_modules(remove_duplicate=False)
    return {name: part for name, part in parts if isinstance(part, nn.Embedding) and name}


class _NoisyTokens(Sharing):
    """The model's attributes and methods, such as `generate`, are its own."""

    def __init__(self, model: nn.Module, scale: float, seed: int) -> None:
        self._scale, self._seed = scale, seed
        super().__init__(model)

    def view_of(self, source: nn.Module) -> nn.Module:
        view = super().view_of(source)
        tables, own = _embeddings(view), getattr(view, "get_input_embeddings", lambda: None)()
        tokens = own if isinstance(own, nn.Embedding) else max(tables.values(), key=lambda table: len(table.weight))
        # An encoder-decoder model has these weights in three tables, and never calls the first.
        for name, table in tables.items():
            if table.weight.data_ptr() == tokens.weight.data_ptr():
                view.set_submodule(name, _NoisyEmbedding(table, self._scale, self._seed).eval())
        return view

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.follow()
        with keeping_input_gradients(args, kwargs):
            return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return self.model_attribute(name)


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
        self.follow()
        with keeping_input_gradients(args, kwargs):
            return self.model(*trees.map_tensors(args, self._perturb), **trees.map_tensors(kwargs, self._perturb))


def embedding_noise(model: ModelLike, scale: float = 0.01, seed: int | None = None) -> nn.Module:
    """The model with one secret draw of noise, kept so that it stays repeatable and can be validated.

    Each token's embedding moves by `scale` times the table's deviation. A model without tokens gets noise of
    deviation `scale` on its floating-point inputs.
    """
    if not 0 < scale < torch.inf:
        raise UsageError(f"A scale of {scale} is out of range: give a number above 0.")
    module = load_model(model).module
    takes_tokens = _embeddings(module) and getattr(module, "main_input_name", "input_ids") == "input_ids"
    return (_NoisyTokens if takes_tokens else _NoisyInputs)(
        module, scale, secrets.randbits(63) if seed is None else seed
    )
