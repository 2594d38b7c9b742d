"""The float model's own layers, found by the operators that it calls, so that any module or ONNX file will do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samebits import ambient
from samebits.inputs.call import Call
from samebits.quantisation.layers import Kind

Apply = Callable[[Tensor, Tensor, Tensor | None], Tensor]
Key = tuple[Any, ...]
_PROBES = 64
_FAR = 2.0**60
_KEPT = 2**16
"""About how many of a call's input values are kept for each layer."""


@dataclass(eq=False)
class FloatLayer:
    """All the calls that use one weight and bias."""

    name: str
    """Its module's, or nothing if the weight is computed."""
    key: Key
    """Equal for the same layer in every copy of the model."""
    kind: Kind
    weight: Tensor
    bias: Tensor | None
    apply: Apply
    """From an input, a weight and a bias to the output."""
    output_axis: int = 0
    """The weight's axis of output features: 1 for an embedding or a transposed convolution."""
    norm: tuple[Tensor, Tensor] | None = None
    """The gain and shift of a batch norm that directly follows."""
    is_folded: bool = False
    bounds: tuple[float, float] = (-torch.inf, torch.inf)
    """Of a ReLU or clamp that follows the layer and its norm."""
    inputs: list[Tensor] = field(default_factory=list)
    """Some rows of each call's input, or for a convolution a patch of each image."""

    def along_outputs(self, values: Tensor) -> Tensor:
        return values.view([-1 if axis == self.output_axis else 1 for axis in range(self.weight.ndim)])

    def folded(self) -> "FloatLayer":
        """With its batch norm in its weight and bias, as exporters write it."""
        if self.norm is None:
            return self
        gain, shift = self.norm
        bias = shift if self.bias is None else self.bias * gain + shift
        return replace(self, weight=self.weight * self.along_outputs(gain), bias=bias, norm=None, is_folded=True)


def probe(values: Tensor, count: int = _PROBES) -> Tensor:
    """The same scattered elements of any tensor of this shape."""
    places = torch.randint(values.numel(), (count,), generator=torch.Generator().manual_seed(0))
    return values.detach().take(places.to(values.device))


def _named(names: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    given = dict(zip(names.split(), args, strict=False)) | dict(kwargs)
    return [given.get(name) for name in names.split()]


def _look_up(indices: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    return table[indices]


def _as_layer(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, FloatLayer] | None:
    """The input and the layer, if this call is one."""
    kind: Kind = "linear"
    apply: Apply = functional.linear
    axis, bias = 0, None
    if name == "linear":
        x, weight, bias = _named("input weight bias", args, kwargs)
    elif name in ("matmul", "__matmul__", "mm") and len(args) == 2 and args[1].ndim == 2:
        x, weight = args[0], args[1].T
    elif name == "addmm" and len(args) == 3 and kwargs.get("alpha", 1) == kwargs.get("beta", 1) == 1:
        added, x, weight = args[0], args[1], args[2].T
        if added.shape[:-1].numel() > 1:
            return None
        bias = added.flatten().expand(len(weight)) if added.ndim or added.any() else None
    elif name.startswith("conv") and name.endswith(("1d", "2d", "3d", "olution")):
        x, weight, bias = _named("input weight bias", args, kwargs)
        settings = {key: value for key, value in kwargs.items() if key not in ("input", "weight", "bias")}
        apply = partial(_convolve, func, tuple(args[3:]), settings)
        kind, axis = "convolution", int("transpose" in name or (name == "convolution" and bool(args[6])))
    elif name == "embedding":
        x, weight = _named("input weight", args, kwargs)[:: 1 if func is functional.embedding else -1]
        kind, apply, axis = "embedding", _look_up, 1
    elif name == "index_select" and len(args) == 3 and args[1] == 0:
        x, weight, kind, apply, axis = args[2], args[0], "embedding", _look_up, 1
    else:
        return None
    if not weight.is_floating_point() or not weight.numel() or (weight.ndim != 2 and kind != "convolution"):
        return None
    key = (kind, *weight.shape, *probe(weight).tolist(), *(() if bias is None else probe(bias, 8).tolist()))
    return x, FloatLayer("", key, kind, weight.detach(), None if bias is None else bias.detach(), apply, axis)


def _convolve(func: Any, rest: tuple[Any, ...], settings: dict[str, Any], *operands: Tensor | None) -> Tensor:
    output: Tensor = func(*operands, *rest, **settings)
    return output


class _LayerMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if func is functional.multi_head_attention_forward:
            # Its projections are layers too.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        run = partial(func, *args, **kwargs)
        if found := _as_layer(func, name, args, kwargs):
            return self.layer(*found, run)
        return self.other(func, name, args, kwargs) if args and isinstance(args[0], Tensor) else run()

    def layer(self, x: Tensor, layer: FloatLayer, run: Callable[[], Tensor]) -> Tensor:
        raise NotImplementedError

    def other(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class _Tracer(_LayerMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.layers: dict[Key, FloatLayer] = {}
        self._names: dict[int, list[str]] = {}
        for name, weight in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
            self._names.setdefault(weight.data_ptr(), []).append(name.removesuffix(".weight"))
        self._module = module
        self._last: tuple[Tensor, FloatLayer] | None = None

    def _name(self, layer: FloatLayer) -> str:
        """Of the modules that share the weight, as an embedding and a head may, the one of the layer's kind."""
        names, modules = self._names.get(layer.weight.data_ptr(), []), self._module.named_modules()
        tables = {name for name, part in modules if isinstance(part, nn.Embedding)} if names[1:] else ()
        return min(names, key=lambda name: (name in tables) != (layer.kind == "embedding"), default="")

    def layer(self, x: Tensor, layer: FloatLayer, run: Callable[[], Tensor]) -> Tensor:
        if layer.key not in self.layers:
            self.layers[layer.key] = replace(layer, name=self._name(layer))
        layer = self.layers[layer.key]
        layer.inputs.append(_some(x.detach(), layer))
        self._last = run(), layer
        return self._last[0]

    def other(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        output = func(*args, **kwargs)
        if self._last is None or args[0] is not self._last[0] or not isinstance(output, Tensor):
            return output
        layer, self._last = self._last[1], None
        if name == "batch_norm" and (layer.kind == "convolution" or output.ndim == 2):
            if output.shape[1] == layer.weight.shape[layer.output_axis]:
                # Whatever its signature, it is a straight line for each channel.
                ends = torch.tensor([0.0, _FAR]).to(output)[:, None].repeat(1, output.shape[1])
                shift, far = func(ends, *args[1:], **kwargs).detach()
                layer.norm, self._last = ((far - shift) / _FAR, shift), (output, layer)
        elif name.rstrip("_") in ("relu", "relu6", "hardtanh", "clamp", "clip"):
            if _scalars(args, kwargs):
                ends = func(torch.tensor([-torch.inf, torch.inf]).to(output), *args[1:], **kwargs)
                layer.bounds = float(ends.min()), float(ends.max())
        elif output.numel() == args[0].numel() and name in ("view", "reshape", "to", "contiguous"):
            self._last = output, layer
        return output


def _scalars(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return all(not isinstance(limit, Tensor) or limit.numel() == 1 for limit in (*args[1:], *kwargs.values()))


def _some(x: Tensor, layer: FloatLayer) -> Tensor:
    if layer.kind == "convolution":
        axes = layer.weight.ndim - 2
        side = max(int((_KEPT / x.shape[:-axes].numel()) ** (1 / axes)), 4 * max(layer.weight.shape[2:]))
        middle = [slice(max(0, (size - side) // 2), (size + side) // 2) for size in x.shape[-axes:]]
        return x[(*[slice(None)] * (x.ndim - axes), *middle)].clone()
    rows = x.flatten() if layer.kind == "embedding" else x.reshape(-1, x.shape[-1])
    count = max(32, _KEPT // layer.weight.shape[1])
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]


def trace_layers(module: nn.Module, call: Call) -> tuple[list[FloatLayer], Any]:
    """The layers in the order of their first use, and the model's output. The module must be in eval mode."""
    tracer = _Tracer(module)
    with torch.no_grad(), ambient.uncompiled(), tracer:
        output = call.copy().on(module)
    return list(tracer.layers.values()), output


Change = Callable[[Tensor], Tensor]


class _Replacer(_LayerMode):
    def __init__(self, changes: Mapping[FloatLayer, Change]) -> None:
        super().__init__()
        self._changes = {layer.key: (layer, change) for layer, change in changes.items()}
        self._skips_norm = False

    def layer(self, x: Tensor, layer: FloatLayer, run: Callable[[], Tensor]) -> Tensor:
        if layer.key not in self._changes:
            return run()
        known, change = self._changes[layer.key]
        # A convolution's padding may follow its input's size.
        known.apply, self._skips_norm = layer.apply, known.is_folded
        return change(x)

    def other(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "batch_norm" and self._skips_norm:
            self._skips_norm = False
            return args[0]
        return func(*args, **kwargs)


def run_replacing(module: nn.Module, call: Call, changes: Mapping[FloatLayer, Change]) -> Any:
    """Run the model with each of these layers replaced by a function of its input. Gradients pass through.

    A folded layer's function stands for its batch norm too.
    """
    with ambient.uncompiled(), _Replacer(changes):
        return call.copy().on(module)
