"""Sends each operator that a model calls to its rule, or refuses it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samebits.defences.arithmetic import kernels, names
from samebits.defences.arithmetic.operators import RULES, ordering
from samebits.defences.arithmetic.sealing import sealed
from samebits.errors import NotExact
from samebits.torch_private import OperatorMode, OpOverload, show_all_operators_to_modes, tree_flatten

Function = Callable[..., Any]
_name = functools.cache(names.operator_name)
_TRACED: dict[str, Function] = {}
_TIED = ("sort", "argsort", "topk")
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "self": "input"}


@functools.cache
def _passes(func: Function) -> bool:
    # With max_norm, the functional embedding rescales its weight before it looks anything up.
    return _name(func)[0] in names.UNROUNDED and func is not torch.nn.functional.embedding


def _has_floats(tree: Any) -> bool:
    flat = tree_flatten(tree)[0]
    return any(isinstance(each, Tensor) and (each.is_floating_point() or each.is_complex()) for each in flat)


class ExactMode(TorchFunctionMode):
    """With `sampling`, random operators pass, since a caller who samples tokens has asked for them."""

    def __init__(self, kernel: str, sampling: bool = False, seal: bool = False) -> None:
        super().__init__()
        self.kernel, self.sampling, self.seal, self.depth = kernel, sampling, seal, 0

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            key = _traced_key(func)
            return _traced(key, self.kernel, *args, **kwargs) if key else func(*args, **kwargs)
        self.depth += 1
        try:
            return func(*args, **kwargs) if _passes(func) else self._compute(func, *_name(func), args, kwargs)
        finally:
            self.depth -= 1

    def _compute(self, func: Function, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if inspect.isfunction(func) and not (func.__name__.startswith("__") and name in RULES):
            with self:
                return torch.overrides.redispatch_function(func, (), args, kwargs)
        outer = kernels.chosen.set(self.kernel)
        try:
            return self._operate(func, name, in_place, args, kwargs)
        except (NotExact, TypeError) as reason:
            raise NotExact(
                f"sb.exact does not cover the operator {name}: {reason}. "
                "Rewrite that part of the model with the operators in docs/exact.md."
            ) from None
        finally:
            kernels.chosen.reset(outer)

    def _operate(self, func: Function, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        floats_first = args and isinstance(args[0], Tensor) and args[0].is_floating_point()
        if floats_first and not (kwargs or in_place or self.seal) and name in RULES:
            return RULES[name](*args)
        if name.startswith(names.RANDOM):
            if self.sampling:
                return func(*args, **kwargs)
            raise NotExact("it is random")
        if name in names.CASTS:
            return self._cast(args[0], func(*args, **kwargs))
        integral = not (floats_first or name in _TIED or "::" in name or _has_floats((args, kwargs)))
        if integral and not _has_floats(result := func(*args, **kwargs)):
            return result
        if name in names.CHECKED and names.CHECKED[name] not in kwargs:
            return sealed(str(func), func, func, args, kwargs) if self.seal and not in_place else func(*args, **kwargs)
        if name not in RULES:
            raise NotExact("no rule defines its bits")
        target = args[0] if in_place else kwargs.get("out")
        kwargs = {_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
        if self.seal and "dropout" not in name:
            result = sealed(name, RULES[name], _unchanged if in_place else func, args, kwargs)
        else:
            result = RULES[name](*args, **kwargs)
        return result if target is None or target is result else target.copy_(result)

    def _cast(self, source: Tensor, result: Any) -> Any:
        if not isinstance(result, Tensor) or result.dtype in (source.dtype, torch.bool):
            return result
        if source.is_floating_point() and not result.is_floating_point():
            return ordering.saturated(source, result.dtype).to(result.device)
        # A compiler drops a round trip through a narrower type, unless the narrow values must be stored.
        return (
            sealed("keep", torch.clone, torch.clone, (result,), {})
            if self.seal and result.is_floating_point()
            else result
        )


def _unchanged(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return target


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def prepare_tracing() -> bool:
    """Runs while Dynamo traces its caller, and leaves nothing in the graph."""
    if not _TRACED:
        show_all_operators_to_modes()
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traced_key(func: Function) -> str:
    """A graph can hold a string, but not a function. Empty for an operator that passes."""
    if _passes(func):
        return ""
    key = " ".join(str(getattr(func, each, "")) for each in ("__module__", "__qualname__", "__name__"))
    _TRACED[key] = func
    return key


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _traced(key: str, kernel: str, /, *args: Any, **kwargs: Any) -> Any:
    mode = ExactMode(kernel, seal=not torch.compiler.is_exporting())
    return mode.__torch_function__(_TRACED[key], (), args, kwargs)


class Watch(OperatorMode):
    """Notes arithmetic that reaches PyTorch without passing the mode, as that of TorchScript or an extension does."""

    bystander = True

    def __init__(self, mode: ExactMode) -> None:
        super().__init__()
        self._mode = mode
        self.missed: list[str] = []

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unseen = not self._mode.depth and not func.is_view and not _passes(func)
        result = func(*args, **kwargs)
        if unseen and _has_floats((args, result)):
            self.missed.append(_name(func)[0])
        return result
