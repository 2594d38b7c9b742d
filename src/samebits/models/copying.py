"""Private copies of a model, so that no backend can change the caller's or another backend's."""

import copy
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from samebits import floats, torch_private

_FLOAT32_LISTS: dict[torch.dtype | None, tuple[str, ...]] = {
    torch.float16: ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
}


class Function(nn.Module):
    """A plain callable as a module. The modules and tensors that it closes over become its own."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.captured = nn.ModuleDict()
        for name, value in captured(function).items():
            if isinstance(value, nn.Module):
                self.captured[f"{name}_"] = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Function":
        if not inspect.isroutine(self.function):
            twin = copy.deepcopy(self.function, memo) if captured(self.function) else self.function
            return Function(twin)
        twins = {name: copy.deepcopy(value, memo) for name, value in captured(self.function).items()}
        return Function(_rebound(self.function, twins))


def captured(function: Callable[..., Any]) -> dict[str, Any]:
    if inspect.ismethod(function):
        return {"self": function.__self__} if isinstance(function.__self__, nn.Module) else {}
    if isinstance(function, functools.partial):
        names = {str(place): each for place, each in enumerate((function.func, *function.args))} | function.keywords
    elif inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        names = {**seen.globals, **seen.nonlocals}
    else:
        names = getattr(function, "__dict__", {})
    return {name: value for name, value in names.items() if isinstance(value, nn.Module) or _is_data(value)}


def _is_data(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_leaf


def _rebound(function: Any, twins: dict[str, Any]) -> Callable[..., Any]:
    if not twins:
        return function  # type: ignore[no-any-return]
    if inspect.ismethod(function):
        return types.MethodType(function.__func__, twins["self"])
    free = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells = tuple(types.CellType(twins[name]) if name in twins else cell for name, cell in free.items())
    replaced = {name: twin for name, twin in twins.items() if name not in free}
    scope = {**function.__globals__, **replaced} if replaced else function.__globals__
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def signature_of(module: nn.Module) -> Callable[..., Any]:
    """The function whose parameters are the model's."""
    module = unwrapped(module)
    return module.function if isinstance(module, Function) else module.forward


class Wrapper(nn.Module):
    """A defence around a model, which takes the same arguments."""

    model: nn.Module


def unwrapped(module: nn.Module) -> nn.Module:
    return unwrapped(module.model) if isinstance(module, Wrapper) else module


def _deep_copy(module: nn.Module, shared: dict[int, Any]) -> nn.Module:
    """Attributes that cannot be copied, such as locks, are shared."""
    try:
        return copy.deepcopy(module, dict(shared))
    except (TypeError, RuntimeError):
        for value in (value for part in module.modules() for key, value in vars(part).items() if key != "_modules"):
            try:
                copy.deepcopy(value, shared | {id(part): part for part in module.modules()})
            except (TypeError, RuntimeError):
                shared[id(value)] = value
        return copy.deepcopy(module, shared)


def inference_view(module: nn.Module) -> nn.Module:
    """A copy in eval mode whose parameters share the original's memory."""
    return _deep_copy(module, {id(each): nn.Parameter(each.detach(), False) for each in module.parameters()}).eval()


def private_copy(
    module: nn.Module, dtype: torch.dtype | None = None, device: torch.device | None = None, share: bool = False
) -> nn.Module:
    """A deep copy, cast as a user would cast it. With `share`, a parameter that needs no cast keeps its memory."""
    plain = (weight for weight in module.parameters() if share and type(weight) is nn.Parameter)
    twin = _deep_copy(module, {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in plain})
    if dtype is not None or device is not None:
        # `from_pretrained` leaves what it computes itself, such as rotary frequencies, in float32.
        stored = twin.state_dict() if hasattr(twin, "config") else None
        computed = {name: each for name, each in twin.named_buffers() if stored is not None and name not in stored}
        kept = _kept_in_float32(twin, dtype)
        twin.to(device=device, dtype=dtype)
        for name, values in kept.items():
            owner, _, attribute = name.rpartition(".")
            getattr(twin.get_submodule(owner), attribute).data = values.to(device, torch.float32)
        for name, buffer in computed.items():
            torch_private.set_buffer(twin, name, buffer.to(device))
    return twin


def _kept_in_float32(module: nn.Module, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """The weights that `from_pretrained` would not cast to `dtype`, in any Transformers model inside the module."""
    kept = {}
    for prefix, part in module.named_modules():
        patterns = [pattern for name in _FLOAT32_LISTS.get(dtype, ()) for pattern in vars(part).get(name) or ()]
        if patterns:
            matches = re.compile("|".join(patterns).replace("*", ".*")).search
            for name, tensor in (*part.named_parameters(), *part.named_buffers()):
                if tensor.is_floating_point() and matches(name):
                    kept[f"{prefix}.{name}".removeprefix(".")] = tensor.data
    return kept


def casting_inputs(module: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """Make the module, and its later copies, cast the floating-point tensors that it is given."""

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(map(cast, args)), {key: cast(value) for key, value in kwargs.items()}

    module.register_forward_pre_hook(before, with_kwargs=True)
    return module


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(floats.bits(tensor.detach().to_dense().cpu().reshape(-1)).contiguous().numpy().data)
    return digest.hexdigest()


def tensor_digests(module: nn.Module) -> dict[str, str]:
    return {name: floats.digest(each)[:32] for name, each in (*module.named_parameters(), *module.named_buffers())}


def combined_digest(digests: dict[str, str]) -> str:
    return hashlib.sha256(" ".join(digests.values()).encode()).hexdigest()
