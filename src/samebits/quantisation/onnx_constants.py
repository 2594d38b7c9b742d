"""Find the model's own tensors for an ONNX graph's constants that belong to no quantised layer."""

from collections.abc import Iterator

from torch import Tensor, nn

from samebits.quantisation.onnx_graph import Constant
from samebits.quantisation.rescaling import ROUNDED
from samebits.quantisation.tracing import probe


class ModelTensors:
    def __init__(self, module: nn.Module) -> None:
        self._by_size: dict[int, list[tuple[str, Tensor]]] = {}
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if tensor.is_floating_point():
                self._by_size.setdefault(tensor.numel(), []).append((name, tensor.detach()))

    def _shaped_like(self, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._by_size.get(values.numel(), []):
            yield name, tensor.reshape(values.shape).float().cpu()
            if tensor.ndim == 2 and tensor.T.shape == values.shape:
                yield name, tensor.T.float().cpu()

    def source_of(self, constant: Constant) -> Tensor | None:
        """The tensor that rounds to this dequantised constant."""
        assert constant.step is not None
        values, reach = constant.values, ROUNDED * constant.step
        fitting = (tensor for _, tensor in self._shaped_like(values) if ((tensor - values).abs() <= reach).all())
        return min(fitting, key=lambda tensor: float((tensor - values).norm()), default=None)

    def changed_from(self, constant: Constant) -> str | None:
        """The name of the tensor that this constant closely resembles, unless it equals one."""
        own, names = probe(constant.values, 1024), []
        reach = 5e-3 * own.abs() + (0 if constant.step is None else probe(constant.step, 1024))
        for name, tensor in self._shaped_like(constant.values):
            other = probe(tensor, 1024)
            if ((other - own).abs() <= reach).all():
                return None
            names.append((float(nn.functional.cosine_similarity(own - own.mean(), other - other.mean(), 0)), name))
        likeness, name = max(names, default=(0, ""))
        return name if likeness > 0.9 else None
