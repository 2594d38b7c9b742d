"""Which modules count as a model's layers, and what kind each is."""

import fnmatch
import re
from collections.abc import Sequence

from torch import nn

from samebits.diagnosis.results import Kind
from samebits.diagnosis.visits import Visit
from samebits.errors import UsageError

MOST_LAYERS = 400
_KINDS: dict[Kind, str] = {
    "norm": r"norm(\dd|act\dd)?$",
    "attention": r"attention$|attn$",
    "feed-forward": r"mlp$|feed_?forward$|ffn$|^ff$|intermediate$|bertoutput$",
    "embedding": r"embed(ding)?s?$|embeddingbag$",
}


def kind_of(name: str, module: nn.Module) -> Kind:
    """By the name of its class, or else by its own."""
    names = (type(module).__name__.lower(), name.rpartition(".")[2].lower())
    return next((kind for each in names for kind, pattern in _KINDS.items() if re.search(pattern, each)), "other")


def choose_layers(model: nn.Module, root: Visit, patterns: Sequence[str] | None = None) -> list[Visit]:
    """The calls of the outermost modules that match a pattern, in the order in which they run.

    Without patterns: attention, feed-forward, norm and embedding blocks whole, and the innermost modules elsewhere.
    """

    def is_layer(visit: Visit, depth: int) -> bool:
        if patterns is not None:
            return visit.name in patterns or any(fnmatch.fnmatchcase(visit.name, each) for each in patterns)
        module = model.get_submodule(visit.name)
        # On its fast path, an encoder layer calls none of its children.
        whole = isinstance(module, nn.TransformerEncoderLayer) or kind_of(visit.name, module) != "other"
        return whole or not visit.children or depth == 0

    def below(visit: Visit, depth: int) -> list[Visit]:
        found = ([each] if is_layer(each, depth) else below(each, depth - 1) for each in visit.children)
        return [layer for each in found for layer in each if layer.outputs]

    for depth in range(16, -1, -1):
        if len(layers := below(root, depth)) <= MOST_LAYERS or patterns is not None:
            break
    if patterns is not None and not layers:
        raise UsageError(f"No module that runs matches {', '.join(patterns)}: use names from model.named_modules().")
    return layers or [root]
