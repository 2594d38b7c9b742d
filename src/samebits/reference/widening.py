"""Run each operator in float64, while the program goes on seeing its own dtypes.

`model.double()` would not do: a model may cast inside, or branch on `x.dtype` and `finfo(x.dtype)`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits import ambient, floats, torch_private
from samebits.reference.decomposing import rewrite
from samebits.torch_private import OperatorMode, OpOverload, tree_flatten, tree_unflatten, written_arguments

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "convolution"}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_LAYERS = ("attention", "rnn")
_CUTOFFS = ("atol", "rtol")
_PROMOTING = {"cat", "stack", "complex"}

# Work is counted, not timed, so that one seed picks the same samples on every machine. The unit is a multiply-add.
_WORK_PER_OPERATOR = 2_000_000
_WORK_PER_ELEMENT = 60


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and is_inexact(value.dtype)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


class Operation:
    """One operator call, which can be run any number of times on stand-ins for its arguments."""

    def __init__(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name = func.overloadpacket.__name__.removesuffix("_")
        self.flat, self._spec = tree_flatten((args, kwargs))
        written = [args[place] if place < len(args) else kwargs.get(key) for place, key in written_arguments(func)]
        if self.name == "native_batch_norm" and args[5]:
            # In training it updates the running statistics, which its schema does not say.
            written += args[3:5]
        targets = {id(each): each for each in tree_flatten(written)[0] if isinstance(each, Tensor)}
        self.written = [next(place for place, each in enumerate(self.flat) if each is one) for one in targets.values()]
        self.floats = [place for place, each in enumerate(self.flat) if is_float(each)]
        self.pointwise = torch.Tag.pointwise in func.tags
        # Fused attention and recurrent layers carry this tag too, for their dropout.
        self.draws = torch.Tag.nondeterministic_seeded in func.tags and not any(part in self.name for part in _LAYERS)

    def argument(self, name: str) -> Any:
        """The argument with this name in the operator's schema, or its default. None if there is no such argument."""
        defaults = torch_private.argument_defaults(self.func)
        return (defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs).get(name)

    def own_dtype(self) -> torch.dtype:
        """The floating-point type that PyTorch would give the result."""
        named = [each for each in self.flat if isinstance(each, torch.dtype) and is_inexact(each)]
        operands = [self.flat[place] for place in self.floats]
        if named or not operands:
            return named[0] if named else torch.get_default_dtype()
        if self.written and self.written[0] in self.floats and self.flat[self.written[0]] is self.args[0]:
            operands = [self.args[0]]
        if not (self.pointwise or self.name in _PROMOTING):
            return operands[0].dtype  # type: ignore[no-any-return]
        dtypes = {each.dtype for each in operands if each.ndim} or {each.dtype for each in operands}
        dtype: torch.dtype = dtypes.pop()
        for other in dtypes:
            dtype = torch.promote_types(dtype, other)
        return dtype

    def run(self, values: list[Any]) -> list[Any]:
        """Run in float64. Returns the flattened results, then any written argument that is not among them."""
        values = [wide_dtype(each) if isinstance(each, torch.dtype) and is_inexact(each) else each for each in values]
        with ambient.setting(torch.get_default_dtype, torch.set_default_dtype, None if self.floats else torch.float64):
            return self._call(values)

    def run_as_written(self) -> list[Any]:
        """Like `run`, but on the program's own arguments and in its own dtypes."""
        return self._call(list(self.flat))

    def _call(self, values: list[Any]) -> list[Any]:
        for place in self.written:
            values[place] = values[place].clone()
        args, kwargs = tree_unflatten(values, self._spec)
        results, self.result_spec = tree_flatten(self.func(*args, **kwargs))
        results += [values[place] for place in self.written if not any(values[place] is each for each in results)]
        self.targets = [next((self.flat[at] for at in self.written if values[at] is each), None) for each in results]
        return results

    def terms(self, result: Tensor) -> int:
        """How many products are summed into each element of a matrix product or convolution."""
        if self.name == "convolution":
            weight = self.args[1]
            return int(weight.numel() // max(1, result.shape[1]))
        return int(self.args[self.name.startswith(("add", "badd"))].shape[-1])


class Widening(OperatorMode):
    def __init__(self, working: torch.dtype) -> None:
        super().__init__()
        self.working = working
        self.work = 0
        self._spare = torch.empty(0, dtype=torch.float64)

    def known(self, tensor: Tensor) -> Tensor | None:
        """The tensor's float64 value, where that is more than its own bits say."""
        return None

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.to(wide_dtype(tensor.dtype)) if (known := self.known(tensor)) is None else known

    def _operands(self, operation: Operation) -> list[Any]:
        """A product's largest operand goes to reused memory, since faulting in fresh pages costs most of a copy."""
        values = list(operation.flat)
        if operation.name in PRODUCTS and operation.floats and not operation.written:
            place = max(operation.floats, key=lambda each: values[each].numel())
            large = values[place]
            if large.layout == torch.strided and not large.is_complex() and self.known(large) is None:
                if len(self._spare) < large.numel() or self._spare.device != large.device:
                    self._spare = large.new_empty(large.numel(), dtype=torch.float64)
                strides = torch.empty_like(large, device="meta").stride()
                values[place] = self._spare.as_strided(large.shape, strides).copy_(large)
        return [self.widen(each) if is_float(each) else each for each in values]

    def compute(self, operation: Operation, values: list[Any], dtype: torch.dtype) -> list[Any]:
        return operation.run(values)

    def keep(self, tensor: Tensor, wide: Tensor, fresh: bool) -> None:
        """`tensor` now holds `wide`, rounded."""

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket.__name__ in _UNMARKED_VIEWS:
            return func(*args, **kwargs)
        if func is torch.ops.aten.embedding.default and self.known(args[0]) is None:
            # Looking up rows is exact, and widening the whole table for it is not worth while.
            return func(*args, **kwargs)
        if (simpler := rewrite(func)) is None:
            try:
                return self._run_wide(Operation(func, args, _with_own_cutoff(func, args, kwargs)))
            except RuntimeError:
                # Most likely it has no float64 kernel. Nothing has been written yet, so its parts can run instead.
                if (simpler := torch_private.decomposition(func)) is None:
                    raise
        with self:
            return simpler(*args, **kwargs)

    def _run_wide(self, operation: Operation) -> Any:
        dtype, values = operation.own_dtype(), self._operands(operation)
        if operation.draws:
            # In float64, a generator would give other numbers for the same seed.
            results = [self.widen(drawn) if is_float(drawn) else drawn for drawn in operation.run_as_written()]
        elif self._narrows_on_purpose(operation, dtype):
            results = [each.to(dtype).to(each.dtype) for each in operation.run(values)]
        else:
            results = self.compute(operation, values, dtype)
        self._count(operation, results)
        narrowed = map(self._narrow(dtype), results, operation.targets)
        return tree_unflatten(list(narrowed)[: operation.result_spec.num_leaves], operation.result_spec)

    def _narrows_on_purpose(self, operation: Operation, dtype: torch.dtype) -> bool:
        """A cast below the working precision is part of what the author wrote, and must round."""
        if operation.name not in ("_to_copy", "copy") or floats.epsilon(dtype) <= floats.epsilon(self.working):
            return False
        source = operation.args[operation.name == "copy"]
        target = operation.args[0].dtype if operation.name == "copy" else operation.kwargs.get("dtype")
        return bool(target == dtype and source.dtype != dtype)

    def _narrow(self, dtype: torch.dtype) -> Callable[[Any, Tensor | None], Any]:
        def narrow(wide: Any, target: Tensor | None) -> Any:
            if target is not None:
                tensor = (target if target.shape == wide.shape else target.resize_(wide.shape)).copy_(wide)
            elif is_float(wide):
                tensor = wide.to(own_type(wide, dtype))
            else:
                return wide
            if is_float(tensor):
                self.keep(tensor, wide, fresh=target is None)
            return tensor

        return narrow

    def _count(self, operation: Operation, results: list[Any]) -> None:
        touched = sum(each.numel() for each in results if isinstance(each, Tensor))
        self.work += _WORK_PER_OPERATOR + _WORK_PER_ELEMENT * touched
        if operation.name in PRODUCTS:
            self.work += touched * operation.terms(results[0])


def _with_own_cutoff(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A pseudoinverse drops singular values below a rounding of its dtype, which must not become float64's."""
    if func is not torch.ops.aten.linalg_pinv.atol_rtol_tensor or any(kwargs.get(key) is not None for key in _CUTOFFS):
        return kwargs
    matrix = args[0]
    return kwargs | {"rtol": matrix.real.new_tensor(floats.epsilon(matrix.dtype) * max(matrix.shape[-2:]))}


def own_type(wide: Tensor, dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or its real or complex counterpart where the result is of the other kind."""
    return (
        dtype if wide.is_complex() == dtype.is_complex else dtype.to_complex() if wide.is_complex() else dtype.to_real()
    )
