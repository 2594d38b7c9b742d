"""Every private PyTorch name that samebits uses, so that a move breaks one file and one test."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["OpOverload", "OperatorMode", "tree_flatten", "tree_unflatten"]


class OperatorMode(TorchDispatchMode):
    """Sees each ATen operator that runs inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports Dynamo, which takes seconds, and nothing is compiled under these modes.
        return False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def operator_modes() -> list[TorchDispatchMode]:
    """Whatever watches or replaces this thread's operators, tracers included."""
    return _get_current_dispatch_mode_stack()


def written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    """Position and name of each argument that the operator's schema says it writes."""
    arguments = enumerate(func._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def set_buffer(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    module.get_submodule(owner)._buffers[attribute] = value


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def graph_compiler(name: str, mode: str | None, dynamic: bool | None) -> Callable[..., Any]:
    """What `torch.compile(backend=name)` calls on each captured graph."""
    if name == "inductor":
        return torch._TorchCompileInductorWrapper(mode, None, dynamic)
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend(name)


def is_compiler_error(error: BaseException) -> bool:
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def graph_breaks() -> dict[str, int]:
    """Count of graph breaks in this process, by reason."""
    from torch._dynamo.utils import counters

    return dict(counters["graph_break"])


def cudagraph_skips() -> int:
    from torch._dynamo.utils import counters

    return counters["inductor"]["cudagraph_skips"]


def kernels_generated() -> int:
    from torch._inductor import metrics

    return metrics.generated_kernel_count
