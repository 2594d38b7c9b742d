"""Every private PyTorch name that samebits uses, so that a move breaks one file and one test."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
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


def operator_library(function: object) -> str | None:
    """For a function from `torch.ops`, its namespace, such as aten."""
    module = getattr(function, "__module__", None) or ""
    return module.rpartition(".")[2] if module.startswith("torch._ops.") else None


def written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    """Position and name of each argument that the operator's schema says it writes."""
    arguments = enumerate(func._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def set_buffer(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    module.get_submodule(owner)._buffers[attribute] = value


def show_all_operators_to_modes() -> None:
    """Dynamo lets some functions, such as hardswish, past a `TorchFunctionMode` that sees them in eager."""
    from torch._dynamo.variables.torch import get_overridable_functions

    for space in (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special, torch._C._fft):  # type: ignore[attr-defined]
        get_overridable_functions().update(
            getattr(space, name) for name in dir(space) if "__" not in name and hasattr(torch.ops.aten, name)
        )
    functional = torch.nn.functional
    get_overridable_functions().update(
        each
        for name, each in vars(functional).items()
        if name[0] != "_" and getattr(each, "__module__", None) == functional.__name__ and not isinstance(each, type)
    )


def jit_is_tracing() -> bool:
    return torch._C._is_tracing()


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


@contextmanager
def onnx_log_on_stderr() -> Iterator[None]:
    """The TorchScript exporter prints the whole graph when it fails, from C++."""
    torch._C._jit_set_onnx_log_output_stream("stderr")
    try:
        yield
    finally:
        torch._C._jit_set_onnx_log_output_stream("stdout")


def drop_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def forget_compiled(model: torch.nn.Module) -> None:
    """After a graph break, Dynamo keeps code for the model's own classes, which counts to their recompile limit."""
    from torch._dynamo import reset_code  # type: ignore[attr-defined]

    for kind in {type(each) for each in model.modules()}:
        if code := getattr(inspect.unwrap(kind.forward), "__code__", None):
            reset_code(code)


def inductor_settings(mode: str | None) -> dict[str, Any]:
    """The plain settings of Inductor that this process or `mode` has changed."""
    from torch._inductor import config, list_mode_options

    changed = {name: getattr(config, name) for name in config._get_dict(skip_default=True)}  # type: ignore[attr-defined]
    plain = {
        name: value
        for name, value in changed.items()
        # A setting that was once patched counts as set, even though it is back at its default.
        if isinstance(value, bool | int | float | str) and value != config._config[name].default  # type: ignore[attr-defined]
    }
    return plain | list_mode_options(mode or "default")


def graph_compiler(
    name: str, mode: str | None, dynamic: bool | None, config: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(backend=name)` calls on each captured graph."""
    if name == "inductor":
        return torch._TorchCompileInductorWrapper(mode, config, dynamic)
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


def decomposition(func: OpOverload) -> Callable[..., Any] | None:
    """The operator written as simpler ones, as PyTorch or the operator's author registered it for compilers."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(func)


@cache
def argument_defaults(func: OpOverload) -> dict[str, Any]:
    """Each argument of the operator by name, in order, with its default or None."""
    return {argument.name: argument.default_value for argument in func._schema.arguments}


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or this one."""
    return getattr(module, "_orig_mod", module)


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def push_operator_mode(mode: Any) -> None:
    """Start a mode in this thread. `with` would also set process-wide flags, which overlapping threads leave set."""
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_operator_mode(mode: OperatorMode) -> bool:
    """End the mode if it is this thread's innermost one, and say whether it was."""
    count = torch._C._len_torch_dispatch_stack()
    innermost = count > 0 and torch._C._get_dispatch_stack_at(count - 1) is mode
    if innermost:
        torch._C._pop_torch_dispatch_stack(None)
    return innermost


swap_frame_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
"""Set what Dynamo does with this thread's new Python frames, None for nothing, and return what it did before."""


def is_exporting() -> bool:
    """Whether this thread is being exported. PyTorch's own flag is also set while another thread is."""
    return torch.compiler.is_exporting() and (
        torch.compiler.is_dynamo_compiling() or torch._guards.detect_fake_mode() is not None
    )


def composite_kernel(func: OpOverload) -> Callable[..., Any] | None:
    """The operator's definition by other operators, if it has no kernel of its own."""
    keys = torch._C.DispatchKey

    def has(key: Any) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))

    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return None
    if not has(keys.CompositeImplicitAutograd) or has(keys.CPU) or has(keys.CompositeExplicitAutograd):
        return None
    return lambda *args, **kwargs: func._op_dk(keys.CompositeImplicitAutograd, *args, **kwargs)


def own_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The very dictionaries that hold a module's own parameters, buffers and submodules."""
    return module._parameters, module._buffers, module._modules


def stored_buffers(module: torch.nn.Module) -> list[str]:
    """Names of the module's own buffers that belong to its state dict."""
    return [name for name, _ in module._buffers.items() if name not in module._non_persistent_buffers_set]


def write_count(values: torch.Tensor) -> int:
    """How often PyTorch has written to a tensor in place. It does not count for one made in inference mode."""
    return 0 if values.is_inference() else values._version


def share_state(module: torch.nn.Module, original: torch.nn.Module) -> None:
    """Make a copy use the original's tables of parameters and buffers. Buffers that only cache stay its own."""
    if not isinstance(module, torch.jit.ScriptModule):
        vars(module)["_parameters"] = original._parameters
        if stored_buffers(original):
            vars(module)["_buffers"] = original._buffers


def set_flag(owner: object, name: str, value: object) -> None:
    """Set an attribute, even one of `torch.backends` after importing PyTorch's test utilities has frozen those."""
    with torch.backends.__allow_nonbracketed_mutation():
        setattr(owner, name, value)


@contextmanager
def without_operator_modes() -> Iterator[None]:
    """Run operators as PyTorch itself would, unseen by whatever watches or replaces them."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes():
        yield
