"""`exact`: a model whose output bits are the same everywhere."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samebits import floats, torch_private, trees
from samebits.defences.arithmetic import VERSION, VERSIONS, formulas, kernels
from samebits.defences.arithmetic.mode import ExactMode, prepare_tracing, watched
from samebits.defences.sharing import Sharing
from samebits.errors import NotExact, UsageError
from samebits.models.loading import ModelLike, load_model
from samebits.reference.widening import Widening


class Exact(Sharing):
    """The model's attributes are its attributes, and the model's methods, such as `generate`, run exactly too."""

    def __init__(self, model: nn.Module, kernel: str, version: int) -> None:
        super().__init__(model)
        self.kernel, self.version = kernel, version

    def view_of(self, source: nn.Module) -> nn.Module:
        if any(isinstance(part, torch.jit.ScriptModule) for part in source.modules()):
            raise NotExact("sb.exact cannot reach inside TorchScript: give the model's plain Python form.")
        view = super().view_of(source)
        _recompute_buffers(view)
        return view

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch_private.is_exporting():
            prepare_tracing()
            with torch.no_grad(), ExactMode(self.kernel, self.version):
                output = self.model(*args, **kwargs)
            return _canonical(output)
        if in_reference_run():
            return self.model(*args, **kwargs)
        output = self._run("__call__", *args, **kwargs)
        if torch.is_grad_enabled() and any(each.requires_grad for each in trees.tensors((args, kwargs)).values()):
            plain = iter(trees.tensors(self.model(*args, **kwargs)).values())
            return trees.map_tensors(output, lambda values: with_slope(values, next(plain)))
        return output

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if not sys.float_info.min / 2:
            raise NotExact("This thread flushes subnormals to zero: call torch.set_flush_denormal(False).")
        self.follow()
        with torch.no_grad(), watched(ExactMode(self.kernel, self.version, sampling=method == "generate")):
            output = getattr(self.model, method)(*args, **kwargs)
        return _canonical(output, self.kernel)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            found = self.model_attribute(name)
        if isinstance(found, nn.Module):
            return _Part(found, self.kernel, self.version)
        return functools.partial(self._run, name) if inspect.ismethod(found) else found

    def extra_repr(self) -> str:
        return f"version={self.version}, kernel={self.kernel}"


class _Part(Exact):
    """A submodule of an exact model, which is a view already."""

    def view_of(self, source: nn.Module) -> nn.Module:
        return source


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


def exact(model: ModelLike, kernel: str = "int16", *, version: int = VERSION) -> Exact:
    """An inference module whose bits depend on no library, thread count, batch, processor, compiler or device.

    It shares the model's weights. `kernel` is `int16` or `float64`, and changes no bit. `version` is the arithmetic's:
    give the one that your stored hashes were made with. An operator that it does not cover raises `NotExact` when
    the model reaches it.
    """
    if kernel not in kernels.KERNELS:
        raise UsageError(f"There is no kernel {kernel!r}: choose {' or '.join(kernels.KERNELS)}.")
    if version not in VERSIONS:
        raise UsageError(f"There is no arithmetic of version {version!r}: choose {' or '.join(map(str, VERSIONS))}.")
    module = load_model(model).module
    return Exact(module.source if isinstance(module, Exact) else module, kernel, version)


def _recompute_buffers(model: nn.Module) -> None:
    """A Hugging Face model computes its rotary frequencies as it loads, with that processor's `pow`."""
    for owner in (each for each in model.modules() if hasattr(each, "_init_weights") and hasattr(each, "config")):
        for part in (each for each in owner.children() if not list(each.parameters()) and not each.state_dict()):
            before = {name: each for name, each in part.named_buffers() if each.is_floating_point()}
            for name, buffer in before.items():
                torch_private.set_buffer(part, name, buffer.clone())
            with contextlib.suppress(NotExact), torch.no_grad(), ExactMode("float64", 1):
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
        digest.update(floats.bits(values.detach().cpu().resolve_neg().reshape(-1)).contiguous().numpy().data)
    return digest.hexdigest()
