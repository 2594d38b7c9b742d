"""The tokens that the search over text may write."""

from typing import Any

import torch
from torch import Tensor

SEPARATOR = "."
_MOST_TWINS = 10


def _stand_alone(tokenizer: Any, stem: str, spellings: list[str]) -> dict[int, str]:
    """The spellings that become exactly one token after `stem`, by that token."""
    length = len(tokenizer(stem.rstrip(), add_special_tokens=False)["input_ids"])
    rows = tokenizer([stem + each for each in spellings], add_special_tokens=False)["input_ids"] if spellings else []
    special = set(tokenizer.all_special_ids)
    pairs = zip(spellings, rows, strict=True)
    return {row[-1]: each for each, row in pairs if len(row) == length + 1 and row[-1] not in special}


def whole_words(tokenizer: Any) -> dict[int, str]:
    spelt = {each.strip() for each in tokenizer.batch_decode([[token] for token in range(len(tokenizer))])}
    return _stand_alone(tokenizer, "a ", sorted(each for each in spelt if each.isascii() and each.isalpha()))


def twins(tokenizer: Any, vectors: Tensor) -> dict[int, str]:
    """Tokens with nearly one embedding, the closest first; or none, if the model has fewer than three.

    Tokens that training never saw end up together. Swapping two moves the margin by far less than any word does,
    and as the gradient predicts, so they are the fine steps that pixels give an image.
    """
    direction = torch.randn(vectors.shape[1], generator=torch.Generator().manual_seed(0))
    order = (vectors @ direction).argsort()
    centre = vectors[order[vectors[order].diff(dim=0).norm(dim=1).argmin()]]
    distances = (vectors - centre).norm(dim=1)
    near = [each for each in distances.argsort()[:200].tolist() if distances[each] < distances.median() / 10]
    spelt = (
        [each for each in tokenizer.batch_decode([[token] for token in near]) if each.strip().isalpha()] if near else []
    )
    found = dict(list(_stand_alone(tokenizer, f"a{SEPARATOR}", spelt).items())[:_MOST_TWINS])
    return found if len(found) >= 3 else {}
