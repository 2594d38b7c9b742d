"""The repeated blocks of a transformer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from samebits.errors import UsageError


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The list of modules that holds the most weights."""
    lists = [each for each in module.modules() if isinstance(each, nn.ModuleList) and len(each) > 1]
    if not lists:
        raise UsageError("The model has no list of blocks: give a Hugging Face language model.")
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters())))


def projections(block: nn.Module) -> list[nn.Module]:
    """The linear layers of a block's feed-forward part. The first one feeds the activation."""
    part: Any = getattr(block, "mlp", None) or getattr(block, "feed_forward", None)
    found = [each for each in part.children() if getattr(getattr(each, "weight", None), "ndim", 0) == 2] if part else []
    if not found:
        raise UsageError(f"{type(block).__name__} has no dense part named mlp: give a model that has.")
    return found


def hidden(output: Any) -> Tensor:
    """A block returns its hidden states alone or first."""
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def watching(parts: list[nn.Module]) -> Iterator[list[Any]]:
    """A list that fills with the parts' outputs, in the order in which they run."""
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(lambda module, args, output: outputs.append(output)))
        yield outputs


@contextmanager
def replaying(blocks: list[nn.Module], output: Any) -> Iterator[None]:
    """The blocks do no work, and give an output that the last of them gave before."""
    for block in blocks:
        block.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        for block in blocks:
            del block.forward
