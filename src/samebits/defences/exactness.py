"""`exact`: a model whose output bits are the same everywhere."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samebits import floats, torch_private, trees
from samebits.defences.arithmetic import VERSION, formulas, kernels
from samebits.defences.arithmetic.mode import ExactMode, Watch, prepare_tracing
from samebits.errors import NotExact, UsageError
from samebits.models.copying import Wrapper, inference_view
from samebits.models.loading import ModelLike, load_model
from samebits.reference.widening import Widening


class Exact(Wrapper):
    """The model's attributes are its attributes, and the model's methods, such as `generate`, run exactly too."""

    version = VERSION

    def __init__(self, model: nn.Module, kernel: str) -> None:
        super().__init__()
        self.model, self.kernel, self.training = model, kernel, False
        self._watched = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            prepare_tracing()
            with torch.no_grad(), ExactMode(self.kernel):
                output = self.model(*args, **kwargs)
            return _canonical(output)
        if in_reference_run():
            return self.model(*args, **kwargs)
        output = self._run(self.model, *args, **kwargs)
        if torch.is_grad_enabled() and any(each.requires_grad for each in trees.tensors((args, kwargs)).values()):
            plain = iter(trees.tensors(self.model(*args, **kwargs)).values())
            return trees.map_tensors(output, lambda values: with_slope(values, next(plain)))
        return output

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not sys.float_info.min / 2:
            raise NotExact("This thread flushes subnormals to zero: call torch.set_flush_denormal(False).")
        mode = ExactMode(self.kernel, sampling=getattr(function, "__name__", "") == "generate")
        if self._watched:
            with torch.no_grad(), mode:
                output = function(*args, **kwargs)
            return _canonical(output, self.kernel)
        # Watching every operator is slow, and one call shows whether the model has such parts.
        with torch.no_grad(), Watch(mode) as watch, mode:
            output = function(*args, **kwargs)
        if watch.missed:
            raise NotExact(
                f"The operator {watch.missed[0]} runs in TorchScript or an extension, where sb.exact cannot reach it: "
                "give the model's plain Python form."
            )
        self._watched = True
        return _canonical(output, self.kernel)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "model":
                raise
        found = getattr(self.model, name)
        if isinstance(found, nn.Module):
            return Exact(found, self.kernel)
        return functools.partial(self._run, found) if inspect.ismethod(found) else found

    def extra_repr(self) -> str:
        return f"version={self.version}, kernel={self.kernel}"


class _Slope(torch.autograd.Function):
    """The exact values with the plain model's gradient, which is what a search needs."""

    @staticmethod
    def forward(context: Any, values: Tensor, plain: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[None, Tensor]:
        return None, slope


def with_slope(values: Tensor, plain: Tensor) -> Tensor:
    return _Slope.apply(values, plain) if plain.requires_grad else values


def in_reference_run() -> bool:
    """A comparison's float64 reference is the plain model, so that a defence is judged against that."""
    return any(isinstance(each, Widening) for each in torch_private.operator_modes())


def _canonical(output: Any, kernel: str = "float64") -> Any:
    """Objects such as a KV cache stay as they are, since the caller hands them back."""
    if isinstance(output, Tensor) and output.is_floating_point():
        fused = kernel != "float64" and output.dtype == torch.float32
        return kernels.apply(formulas.canonical, output) if fused else formulas.canonical(output)
    if isinstance(output, Mapping):
        items = {key: _canonical(value, kernel) for key, value in output.items()}
        return type(output)(**items) if hasattr(output, "__dataclass_fields__") else items
    if isinstance(output, list | tuple):
        values = [_canonical(each, kernel) for each in output]
        return type(output)(*values) if hasattr(output, "_fields") else type(output)(values)
    return output


def exact(model: ModelLike, kernel: str = "int16") -> Exact:
    """An inference module whose bits depend on no library, thread count, batch, processor, compiler or device.

    It shares the model's weights. `kernel` is `int16` or `float64`, and changes no bit. An operator that the
    arithmetic does not cover raises `NotExact` when the model reaches it.
    """
    if kernel not in kernels.KERNELS:
        raise UsageError(f"There is no kernel {kernel!r}: choose {' or '.join(kernels.KERNELS)}.")
    module = load_model(model).module
    module = module.model if isinstance(module, Exact) else module
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise NotExact("sb.exact cannot reach inside TorchScript: give the model's plain Python form.")
    view = inference_view(module)
    _recompute_buffers(view)
    return Exact(view, kernel)


def _recompute_buffers(model: nn.Module) -> None:
    """A Hugging Face model computes its rotary frequencies as it loads, with that processor's `pow`."""
    for owner in (each for each in model.modules() if hasattr(each, "_init_weights") and hasattr(each, "config")):
        for part in (each for each in owner.children() if not list(each.parameters()) and not each.state_dict()):
            before = {name: each for name, each in part.named_buffers() if each.is_floating_point()}
            for name, buffer in before.items():
                torch_private.set_buffer(part, name, buffer.clone())
            with contextlib.suppress(NotExact), torch.no_grad(), ExactMode("float64"):
                owner._init_weights(part)  # type: ignore[operator]
            for name, buffer in before.items():
                # Anything more than rounding is the user's own change, and stays.
                if not torch.allclose(part.get_buffer(name), buffer, rtol=4 * floats.epsilon(buffer.dtype), atol=0):
                    torch_private.set_buffer(part, name, buffer)


def output_hash(output: Any) -> str:
    """SHA-256 of the type, shape and bits of each value in a model's output."""
    digest = hashlib.sha256()
    for values in trees.leaves(output).values():
        digest.update(f"{floats.dtype_name(values.dtype)} {tuple(values.shape)}".encode())
        digest.update(floats.bits(values.detach().cpu().reshape(-1)).contiguous().numpy().data)
    return digest.hexdigest()
