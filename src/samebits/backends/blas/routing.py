"""Send PyTorch's matrix products to a library."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.backends.blas.library import DTYPES, Library
from samebits.torch_private import OperatorMode, OpOverload, composite_kernel

aten = torch.ops.aten
_PLAIN = {aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default}
_ADDING = {aten.addmm.default, aten.baddbmm.default, aten.addmv.default}
# Most operators only pass through, and hashing one costs more than its id.
_WATCHED = {id(each) for each in (*_PLAIN, *_ADDING, aten.convolution.default, aten.mkldnn_rnn_layer.default)}
_composite_kernel = functools.cache(composite_kernel)


class Routing(OperatorMode):
    def __init__(self, library: Library, convolutions: bool) -> None:
        super().__init__()
        self._library, self._convolutions = library, convolutions
        self.served = 0
        self.left: Counter[str] = Counter()
        """Products and convolutions that stayed on PyTorch's own kernels."""

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id(func) not in _WATCHED:
            # In inference mode an operator such as linear arrives whole, with its products hidden inside.
            if (torch.is_inference_mode_enabled() or _begins_with_inference_tensor(args)) and (
                kernel := _composite_kernel(func)
            ):
                with self:
                    return kernel(*args, **kwargs)
            return func(*args, **kwargs)
        if func in _PLAIN or func in _ADDING:
            first, second = args[-2:]
            if first.shape[-1] == second.shape[max(0, second.ndim - 2)] and _routable(*args):
                return self._product(first, second, args[0] if func in _ADDING else None, **kwargs)
            self.left["products"] += bool(first.numel() and second.numel())
        elif func is aten.convolution.default:
            if self._convolutions and args[0].ndim in (3, 4) and not args[6] and _routable(*args[:2]):
                return self._convolution(*args)
            self.left["convolutions"] += 1
        else:
            self.left["recurrent layers"] += 1
        return func(*args, **kwargs)

    def _product(self, first: Tensor, second: Tensor, bias: Tensor | None, alpha: float = 1, beta: float = 1) -> Tensor:
        """Vectors, matrices or stacks of matrices. As in PyTorch, the bias is the accumulator's first value."""
        shape = (*first.shape[:-1], *second.shape[-1:]) if second.ndim > 1 else first.shape[:-1]
        result = torch.zeros(shape, dtype=first.dtype, device=self._library.device)
        if bias is not None and beta:
            result.copy_(bias)
        else:
            beta = 0
        # The library reads memory, which holds the opposite values for a lazily negated view.
        left, right = (operand.resolve_neg().to(self._library.device) for operand in (first, second))
        if second.ndim == 1:
            matrices = [(left.reshape(-1, len(right)), right[:, None], result.view(-1, 1))]
        else:
            matrices = [(left, right, result)] if second.ndim == 2 else list(zip(left, right, result, strict=True))
        for each in matrices:
            self._library.gemm(*each, alpha, beta)
        self.served += len(matrices)
        return result.to(first.device)

    def _convolution(self, images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        """One product of the filters with the unfolded patches, for each sample and group."""
        groups = settings[-1]
        stride, padding, dilation = ((tuple(each) * 2)[: images.ndim - 2] for each in settings[:3])
        if images.ndim == 3:
            flat = images[:, :, None], weight[:, :, None], bias, [1, *stride], [0, *padding], [1, *dilation], groups
            return self._convolution(*flat)[:, :, 0]
        geometry = zip(images.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        size = [(length + 2 * pad - gap * (span - 1) - 1) // step + 1 for length, span, step, pad, gap in geometry]
        filters = weight.reshape(groups, len(weight) // groups, -1)
        offsets = None if bias is None else bias.reshape(groups, -1, 1)
        outputs = []
        for image in images.split(1):
            patches = functional.unfold(image, weight.shape[2:], dilation, padding, stride)
            outputs.append(self._product(filters, patches.view(groups, filters.shape[2], -1), offsets))
        return torch.stack(outputs).view(len(images), len(weight), *size)


def _begins_with_inference_tensor(args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and args[0].is_inference()


def _routable(*operands: Tensor) -> bool:
    dtype = operands[0].dtype
    return dtype in DTYPES and all(
        each.dtype == dtype and each.layout == torch.strided and each.numel() for each in operands
    )
