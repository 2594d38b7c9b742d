"""Under `torch.compile`, each rule is one operator that the compiler cannot look into, fuse or simplify."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.defences.arithmetic import kernels
from samebits.torch_private import tree_flatten, tree_unflatten

Function = Callable[..., Any]
_STEPS: dict[str, Callable[[bool, list[Tensor], list[int]], Any]] = {}


def _contiguous(result: Any) -> list[Tensor]:
    return [each.contiguous() for each in tree_flatten(result)[0]]


@torch.library.custom_op("samebits::exact", mutates_args=())
def _step(key: str, tensors: list[Tensor], sizes: list[int], anchor: Tensor) -> list[Tensor]:
    given = {each.untyped_storage().data_ptr() for each in tensors}
    results = _contiguous(_STEPS[key](True, tensors, sizes))
    return [each.clone() if each.untyped_storage().data_ptr() in given else each for each in results]


@_step.register_fake
def _(key: str, tensors: list[Tensor], sizes: list[int], anchor: Tensor) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tree_flatten(_STEPS[key](False, tensors, sizes))[0]]


def sealed(name: str, rule: Function, plain: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`rule(*args, **kwargs)` as one opaque step. `plain` is PyTorch's own operator, which knows the shapes."""
    flat, structure = tree_flatten((args, kwargs))
    flat = [float(each) if isinstance(each, torch.SymFloat) else each for each in flat]
    template = [
        Tensor if isinstance(each, Tensor) else int if isinstance(each, torch.SymInt) else each for each in flat
    ]
    arithmetic = kernels.chosen.get()

    def run(real: bool, tensors: list[Tensor], sizes: list[int]) -> Any:
        sources = {id(Tensor): iter(tensors), id(int): iter(sizes)}
        args, kwargs = tree_unflatten(
            [next(sources[id(each)]) if id(each) in sources else each for each in template], structure
        )
        outer = kernels.chosen.set(arithmetic)
        try:
            return (rule if real else plain)(*args, **kwargs)
        finally:
            kernels.chosen.reset(outer)

    key = f"{name} {arithmetic} {tree_unflatten(template, structure)}"
    _STEPS[key] = run
    tensors = [each for each in flat if isinstance(each, Tensor)]
    sizes: list[Any] = [each for each in flat if isinstance(each, torch.SymInt)]
    # The anchor gives a step without tensors, such as arange, a device to be dispatched by.
    results = _step(key, tensors, sizes, tensors[0] if tensors else torch.empty(0))
    return tree_unflatten(results, tree_flatten(run(False, tensors, sizes))[1])
