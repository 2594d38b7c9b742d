"""Find the places where an ONNX graph computes with quantised weights, and the float operator that each stands for."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from samebits.errors import CannotRun
from samebits.quantisation.layers import Format, Kind, Quantiser
from samebits.quantisation.onnx_graph import Constant, OnnxGraph, attributes, inputs_of, make_node, spread

_DYNAMIC = Quantiser(0, 255)
_SUFFIX = re.compile(r"(_quant|(_matmul)?_Q[48])$")
"""What ONNX Runtime's quantisers add to a node's name."""


@dataclass(frozen=True, eq=False)
class Site:
    node: Any
    """The node that makes the float result."""
    in_float: Any
    """What replaces it."""
    name: str
    kind: Kind = "linear"
    weight: Constant | None = None
    """In the layout that `in_float` takes. None for a product of two activations."""
    slot: int = 1
    """Of the weight among the inputs of `in_float`."""
    is_transposed: bool = False
    """Whether that layout is (inputs, outputs)."""
    bias: str = ""
    bias_slot: int = 2
    """Among the inputs of `in_float`. Beyond them, the bias is added by a node of its own."""
    dynamic: Quantiser | None = None
    parts: list[int] = field(default_factory=list)
    """The widths of the layers that a fused weight holds."""


def find_sites(graph: OnnxGraph) -> Iterator[Site]:
    for node in graph.nodes:
        if node.op_type in _FINDERS:
            for site in _FINDERS[node.op_type](graph, node):
                yield replace(site, name=_SUFFIX.sub("", site.name) or site.node.output[0])


def _dequantised_weight(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    """QDQ."""
    if not graph.is_dequantised(node.input[1]):
        return
    weight, settings, is_convolution = graph.constant(node.input[1]), attributes(node), node.op_type.startswith("Conv")
    if is_convolution or (weight.values.ndim == 2 and settings.get("alpha", 1) == 1):
        bias = inputs_of(node, 3)[2]
        yield Site(
            node,
            node,
            node.name,
            "convolution" if is_convolution else "linear",
            weight,
            is_transposed=not is_convolution and not settings.get("transB"),
            bias=bias if graph.is_constant(bias) else "",
        )


def _table(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    """A Gather from a dequantised table, or from levels that are dequantised next."""
    if attributes(node).get("axis", 0) or not graph.is_constant(node.input[0]):
        return
    if graph.is_dequantised(node.input[0]):
        if (table := graph.constant(node.input[0])).values.ndim == 2:
            yield Site(node, node, node.name, "embedding", table, slot=0)
        return
    for restoring in graph.readers.get(node.output[0], []):
        if restoring.op_type == "DequantizeLinear" and (levels := graph.constant(node.input[0])).values.ndim == 2:
            _, scale, zero = inputs_of(restoring, 3)
            table = graph.dequantised(levels, scale, zero, -1)
            yield Site(restoring, make_node("Gather", node.input, restoring.output), node.name, "embedding", table, 0)


def _unrounded(graph: OnnxGraph, levels: str) -> str:
    """The float value that a DynamicQuantizeLinear made these levels from."""
    rounding = graph.made_by(levels, "DynamicQuantizeLinear")
    return "" if rounding is None else str(rounding.input[0])


def _integer_product(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    """Dynamic quantisation: the integer sums are cast, and multiplied by the product of the two scales."""
    cast = graph.read_by(node.output[0], "Cast")
    scaling = cast and graph.read_by(cast.output[0], "Mul")
    scales = scaling and graph.made_by(next(name for name in scaling.input if name != cast.output[0]), "Mul")
    first, second, _, zero = inputs_of(node, 4)
    if not scales or not (x := _unrounded(graph, first)):
        return
    op_type = node.op_type.removesuffix("Integer")
    in_float = make_node(op_type, [x, _unrounded(graph, second)], scaling.output, **attributes(node))
    if in_float.input[1] and not graph.is_constant(in_float.input[1]):
        yield Site(scaling, in_float, node.name)
        return
    scale = next(filter(graph.is_constant, scales.input), "")
    if in_float.input[1]:
        weight = _rounded_when_run(graph.constant(in_float.input[1]))
    elif scale:
        weight = graph.dequantised(graph.constant(second), scale, zero, 0 if op_type == "Conv" else -1)
    else:
        return
    if op_type == "Conv":
        yield Site(scaling, in_float, node.name, "convolution", weight, dynamic=_DYNAMIC)
    elif weight.values.ndim == 2:
        yield Site(scaling, in_float, node.name, "linear", weight, is_transposed=True, dynamic=_DYNAMIC)


def _rounded_when_run(weight: Constant) -> Constant:
    """A tied weight, which the graph transposes and then quantises as if it were an activation."""
    step = (weight.values.max().clamp(min=0) - weight.values.min().clamp(max=0)) / 255
    step = step + (0 if weight.step is None else weight.step)
    return Constant(_DYNAMIC(weight.values), weight.type, step.expand(weight.values.shape))


def _product(node: Any, x: str, weight: Constant, bias: str, dynamic: Quantiser | None) -> Site:
    in_float = make_node("MatMul", [x, ""], node.output)
    return Site(node, in_float, node.name, "linear", weight, is_transposed=True, bias=bias, dynamic=dynamic)


def _fused_dynamic_product(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    if node.op_type == "DynamicQuantizeMatMul":
        x, levels, scale, zero, bias = inputs_of(node, 5)
    else:
        rounded, levels, _, scale, _, zero, bias = inputs_of(node, 7)
        x = _unrounded(graph, rounded)
    if x and graph.is_constant(levels):
        yield _product(node, x, graph.dequantised(graph.constant(levels), scale, zero, -1), bias, _DYNAMIC)


def _attention(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    rounded, levels, bias, _, scale, mask, _, zero, past = inputs_of(node, 9)
    if x := _unrounded(graph, rounded):
        weight, settings = graph.dequantised(graph.constant(levels), scale, zero, -1), attributes(node)
        in_float = make_node("Attention", [x, "", bias, mask, past], node.output, domain=node.domain, **settings)
        site = _product(node, x, weight, bias, _DYNAMIC)
        yield replace(site, in_float=in_float, parts=[weight.values.shape[1] // 3] * 3)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Bytes that hold one level each, or two with the first in the low half."""
    return packed if bits == 8 else torch.stack([packed % 16, packed // 16], -1).flatten(-2)


def _format(bits: int) -> Format:
    if bits not in (4, 8):
        raise CannotRun(f"it is quantised to int{bits}, a format that samebits does not know: use 4 or 8 bits.")
    return "int4" if bits == 4 else "int8"


def _blockwise_product(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    x, packed, scale, zero, groups, bias = inputs_of(node, 6)
    settings = attributes(node)
    width, height, block, bits = settings["K"], settings["N"], settings["block_size"], settings.get("bits", 4)
    format_name, scales = _format(bits), graph.constant(scale)
    levels = _unpacked(graph.constant(packed).values.reshape(height, -1), bits)[:, :width]
    group = graph.constant(groups).values.long()[:width] if groups else torch.arange(width) // block
    step, zeros = scales.values.reshape(height, -1)[:, group], torch.tensor(2.0 ** (bits - 1))
    if zero:
        stored = graph.constant(zero)
        zeros = _unpacked(stored.values.reshape(height, -1), 8 if stored.type == scales.type else bits)[:, group]
    weight = Constant(((levels - zeros) * step).T, scales.type, step.abs().T, format_name)
    dynamic = Quantiser(-127, 127, symmetric=True, per_row=True) if settings.get("accuracy_level") == 4 else None
    yield _product(node, x, weight, bias, dynamic)


def _blockwise_table(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    packed, indices, scale, zero = inputs_of(node, 4)
    settings, levels = attributes(node), graph.constant(packed)
    axis, block, bits = settings.get("quantize_axis", 1), settings.get("block_size", 128), settings.get("bits", 4)
    if settings.get("gather_axis", 0) or levels.values.ndim != 2:
        return
    if levels.type != 2:
        table = graph.dequantised(levels, scale, zero, axis, block)
    else:
        format_name, scales, values = _format(bits), graph.constant(scale), _unpacked(levels.values, bits)
        step = spread(scales.values, values.shape, axis, block)
        zeros = (
            spread(_unpacked(graph.constant(zero).values, bits), values.shape, axis, block) if zero else 2 ** (bits - 1)
        )
        table = Constant((values - zeros) * step, scales.type, step.abs().expand(values.shape), format_name)
    yield Site(node, make_node("Gather", ["", indices], node.output), node.name, "embedding", table, slot=0)


def _fused_embeddings(graph: OnnxGraph, node: Any) -> Iterator[Site]:
    """Three tables and a norm in one node, whose scales and zero points follow its float form's inputs."""
    given = inputs_of(node, 18)
    in_float = make_node("EmbedLayerNormalization", given[:8], node.output, domain=node.domain, **attributes(node))
    for slot in (slot for slot in range(2, 7) if given[slot]):
        table = graph.dequantised(graph.constant(given[slot]), given[slot + 6], given[slot + 11], -1)
        yield Site(node, in_float, node.name, "embedding", table, slot)


_FINDERS: dict[str, Callable[[OnnxGraph, Any], Iterator[Site]]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "MatMul", "Gemm"), _dequantised_weight),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), _integer_product),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _fused_dynamic_product),
    "Gather": _table,
    "QAttention": _attention,
    "MatMulNBits": _blockwise_product,
    "GatherBlockQuantized": _blockwise_table,
    "QEmbedLayerNormalization": _fused_embeddings,
}
