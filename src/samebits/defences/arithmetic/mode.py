"""Sends each operator that a model calls to its rule, or refuses it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samebits import torch_private
from samebits.defences.arithmetic import kernels, names
from samebits.defences.arithmetic.operators import RULES, ordering
from samebits.defences.arithmetic.sealing import sealed
from samebits.errors import NotExact, brief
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

    def __init__(self, kernel: str, version: int, sampling: bool = False, seal: bool = False) -> None:
        super().__init__()
        self.kernel, self.version, self.sampling, self.seal = kernel, version, sampling, seal
        self.watch: EscapeDetector | None = None

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            key = _traced_key(func)
            return _traced(key, self.kernel, self.version, *args, **kwargs) if key else func(*args, **kwargs)
        # Watching what passes through here would be slow, and show nothing.
        paused = self.watch is not None and torch_private.pop_operator_mode(self.watch)
        # Where the user has compiled a part of the model, Dynamo would now compile the rules themselves.
        compiler = torch_private.swap_frame_compiler(None)
        try:
            return func(*args, **kwargs) if _passes(func) else self._compute(func, *_name(func), args, kwargs)
        finally:
            torch_private.swap_frame_compiler(compiler)
            if paused:
                torch_private.push_operator_mode(self.watch)

    def _compute(self, func: Function, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if inspect.isfunction(func) and not (func.__name__.startswith("__") and name in RULES):
            with self:
                return torch.overrides.redispatch_function(func, (), args, kwargs)
        outer = kernels.chosen.set(kernels.Arithmetic(self.kernel, self.version))
        try:
            return self._operate(func, name, in_place, args, kwargs)
        except NotExact as reason:
            raise _uncovered(name, str(reason)) from None
        except TypeError as reason:
            raise _uncovered(name, f"its rule does not take these arguments ({brief(reason)})") from None
        except Exception as error:
            failure = brief(error)
        finally:
            kernels.chosen.reset(outer)
        # If PyTorch fails too, the mistake is the caller's, and PyTorch's own error says it best.
        plain = func(*args, **kwargs)
        if not any(isinstance(value, Tensor) and value.numel() for value in tree_flatten(plain)[0]):
            return plain
        raise _uncovered(name, f"its rule does not take these arguments ({failure})")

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
        if target is not None and not in_place and target.shape != result.shape:
            target.resize_(result.shape)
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


def _uncovered(name: str, reason: str) -> NotExact:
    return NotExact(
        f"sb.exact does not cover the operator {name}: {reason}. "
        "Rewrite that part of the model with the operators in docs/exact.md."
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
def _traced(key: str, kernel: str, version: int, /, *args: Any, **kwargs: Any) -> Any:
    mode = ExactMode(kernel, version, seal=not torch_private.is_exporting())
    return mode.__torch_function__(_TRACED[key], (), args, kwargs)


@contextmanager
def watched(mode: ExactMode) -> Iterator[None]:
    """Run a block under the mode, and refuse it if any arithmetic went past."""
    mode.watch = watch = EscapeDetector()
    torch_private.push_operator_mode(watch)
    try:
        with mode:
            yield
    finally:
        torch_private.pop_operator_mode(watch)
    if watch.missed:
        raise NotExact(
            f"The operator {watch.missed[0]} runs in TorchScript or an extension, where sb.exact cannot reach it: "
            "give the model's plain Python form."
        )


class EscapeDetector(OperatorMode):
    """Notes arithmetic that reaches PyTorch without passing the mode, as that of TorchScript or an extension does."""

    bystander = True

    def __init__(self) -> None:
        super().__init__()
        self.missed: list[str] = []

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unseen = not func.is_view and not _passes(func)
        result = func(*args, **kwargs)
        if unseen and _has_floats((args, result)):
            self.missed.append(_name(func)[0])
        return result
