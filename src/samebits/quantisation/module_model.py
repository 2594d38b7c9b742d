"""A served PyTorch module whose layers a library, or its author, has quantised."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient
from samebits.backends.backend import Backend
from samebits.backends.served import Served, served_object
from samebits.errors import CannotRun, printable
from samebits.models.copying import casting_inputs, inference_view, private_copy
from samebits.models.model import Model, main_device, main_dtype
from samebits.models.quantised_parts import dequantised_from, quantised_parts, quantiser_of
from samebits.quantisation.flaws import Flaw
from samebits.quantisation.layers import Format, QuantisedLayer
from samebits.quantisation.matching import Match
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.module_layers import as_stored, float_layer
from samebits.quantisation.module_libraries import LIBRARIES, UnknownFormat, UnknownWidth, kind_of, plain
from samebits.quantisation.module_probing import probe_layer
from samebits.quantisation.rescaling import find_rescaling
from samebits.torch_private import forward_hooks


@dataclass(eq=False)
class QuantisedModule(QuantisedModel):
    backend: Backend
    served: nn.Module
    """The callable."""
    root: str
    """The part of it that has the model's names, which is all of it unless it has been wrapped."""
    sources: dict[str, nn.Module]
    """The float model's modules, by those names."""
    layers: list[QuantisedLayer] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    probed: dict[str, torch.dtype] = field(default_factory=dict)
    """The layers that were read by running them, with the dtype that each takes."""

    @classmethod
    def open(cls, backend: Backend, model: Model) -> "QuantisedModule | None":
        if backend.runner is not Served or not isinstance(served := served_object(backend.options), nn.Module):
            return None
        if not ((declared := dequantised_from(served) or backend.format) or quantised_parts(served)):
            return None
        root, sources = _common_root(served, inference_view(model.module))
        opened = cls(backend, served, root, sources)
        opened._read(declared)
        if not opened.layers:
            return None
        opened.flaws = opened._changed_outside()
        opened.precision = next(iter(opened.probed.values()), None) or main_dtype(served) or torch.float32
        return opened

    @property
    def parts(self) -> dict[str, nn.Module]:
        return dict(self.served.get_submodule(self.root).named_modules())

    def _read(self, declared: Any) -> None:
        """Read the layers that a library has converted. With a `declared` format, probe the others."""
        converted, known = quantised_parts(self.served.get_submodule(self.root)), {}
        for name, part in converted.items():
            library = str(quantiser_of(part))
            try:
                if library not in LIBRARIES:
                    raise UnknownFormat(type(part).__name__)
                known[name] = LIBRARIES[library].read(name, part)
            except UnknownFormat as format:
                if not declared or isinstance(format, UnknownWidth):
                    raise _unknown(name, library, format) from None
        for name, part in self.parts.items():
            source = self.sources.get(name)
            is_layer = source is not None and kind_of(source) is not None
            if name in known:
                self.layers.append(known[name])
            if name in converted and not is_layer:
                self.unread.append(name)
            elif (
                declared
                and is_layer
                and name not in known
                and (name in converted or not self._is_float(name, bool(known)))
            ):
                self._probe(name, part, declared)
        outside = quantised_parts(self.served).keys() - {f"{self.root}.{name}".strip(".") for name in converted}
        self.unread += sorted(outside)

    def _is_float(self, name: str, has_library: bool) -> bool:
        """Beside a library's layers, one that runs the model's code was left in float, whatever its weights."""
        part: Any = self.served.get_submodule(self.root).get_submodule(name)
        source: Any = self.sources[name]
        if type(part).forward is not type(source).forward:
            return False
        if has_library:
            return True
        is_hooked = "forward" in vars(part) or len(forward_hooks(part)) > len(forward_hooks(source))
        return not is_hooked and type(part.weight) is type(source.weight) and _is_cast(part.weight, source.weight)

    def _probe(self, name: str, part: nn.Module, format: Format) -> None:
        source: Any = self.sources[name]
        for dtype in dict.fromkeys([source.weight.dtype, main_dtype(self.served) or torch.float32]):
            try:
                with ambient.seeded(0), ambient.uncompiled():
                    layer = probe_layer(name, private_copy(part), source, format, dtype)
            except Exception:
                # It takes another dtype, or other arguments than the model's layer.
                continue
            if layer is not None:
                self.layers.append(layer)
                self.probed[name] = dtype
                return
        self.unread.append(name)

    def _changed_weights(self) -> list[str]:
        parts, changed = self.parts, []
        quantised = (parts[name] for name in (*(layer.name for layer in self.layers), *self.unread) if name in parts)
        skipped = {inner for part in quantised for inner in part.modules()}
        for name, part in parts.items():
            if part not in skipped and name in self.sources:
                own = _own_tensors(self.sources[name])
                shared = ((key, tensor) for key, tensor in _own_tensors(part).items() if key in own)
                changed += [f"{name}.{key}".lstrip(".") for key, tensor in shared if not _is_cast(tensor, own[key])]
        return changed

    def _changed_outside(self) -> list[Flaw]:
        """SmoothQuant and AWQ change norms on purpose. If a layer has such factors, the outputs must tell."""
        if not (changed := self._changed_weights()) or any(map(self._has_input_factors, self.layers)):
            return []
        fix = "Quantise this model again, as the module was made from other weights or changed afterwards."
        return [Flaw("weights", name, "it is not quantised, and differs from the model's", fix) for name in changed]

    def _has_input_factors(self, layer: QuantisedLayer) -> bool:
        source: Any = self.sources.get(layer.name)
        if source is None or layer.kind == "embedding" or kind_of(source) is None:
            return False
        weight = as_stored(source, plain(source.weight))
        factors = find_rescaling(layer, weight, 0) if weight.shape == layer.weight.shape else None
        return factors is not None and bool(factors.inputs.std() > 0.02)

    def recipe(self, names: Sequence[str]) -> str:
        parts, quantised = self.parts, {layer.name for layer in self.layers}
        library = LIBRARIES.get(str(quantiser_of(parts[self.layers[0].name])))
        if library is None and not dequantised_from(self.served):
            return f"keep_in_float={list(names)}"
        every = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)
        classes = tuple(kind for kind in every if any(isinstance(self.sources.get(name), kind) for name in quantised))
        already = [name for name, part in parts.items() if isinstance(part, classes) and name not in quantised]
        if library is None:
            return f"modules_to_not_convert={[*names, *already]}"
        return library.recipe([*names, *already], [kind.__name__ for kind in classes])

    def with_float(self, matches: Sequence[Match], folder: Path) -> Backend:
        return self._serving(self._restored(matches, None))

    def unquantised(self, matches: Sequence[Match], module: nn.Module, folder: Path) -> tuple[Backend, float]:
        """In float32, as half precision's noise would hide a mistake, unless the user's own code may cast."""
        if self.precision == torch.float32 or self.probed or self.root:
            return self.with_float(matches, folder), 0.0
        return self._serving(casting_inputs(self._restored(matches, torch.float32), torch.float32)), 0.0

    def _serving(self, module: nn.Module) -> Backend:
        return replace(self.backend, options=self.backend.options | {"call": module})

    def _restored(self, matches: Sequence[Match], dtype: torch.dtype | None) -> nn.Module:
        """A copy with the model's own kind of layer in these places, all of it in `dtype` if one is given."""
        holder = nn.ModuleList([private_copy(self.served, share=True)])
        root, replacements = holder[0].get_submodule(self.root), {}
        for match in matches:
            name, scale = match.layer.name, match.layer.input_scale
            layer = float_layer(self.sources[name], match.weight if scale is None else match.weight * scale, match.bias)
            computes_in = dtype or self.probed.get(name, self.precision)
            replacements[root.get_submodule(name)] = layer.to(main_device(self.served), computes_in)
        for name, part in list(holder.named_modules(remove_duplicate=False)):
            if part in replacements:
                holder.set_submodule(name, replacements[part])
        return holder[0].to(dtype) if dtype else holder[0]


def _own_tensors(part: nn.Module) -> dict[str, Tensor]:
    return dict([*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)])


def _is_cast(served: Tensor, own: Tensor) -> bool:
    """Whether one is the other, or the other cast to its precision."""
    served, own = served.detach().cpu(), own.detach().cpu()
    coarser = served.dtype if served.is_floating_point() and 2 <= served.itemsize < own.itemsize else own.dtype
    return served.shape == own.shape and torch.allclose(served.to(coarser), own.to(coarser), 0, 0, equal_nan=True)


def _unknown(name: str, library: str, format: UnknownFormat) -> CannotRun:
    remedy = "declare dtype=int8, int4 or fp8 if it is one of those"
    if isinstance(format, UnknownWidth):
        remedy = "judge its changed answers yourself"
    where = f"its layer {printable(name)}" if name else "it"
    return CannotRun(f"{where} is in a format that samebits does not know, {library}'s {format}: {remedy}.")


def _common_root(served: nn.Module, model: nn.Module) -> tuple[str, dict[str, nn.Module]]:
    """Either may be wrapped, as by `torch.compile`: the name of the served part, and the modules of the model's."""

    def nested(module: nn.Module) -> list[tuple[str, dict[str, nn.Module]]]:
        return [(name, dict(part.named_modules())) for name, part in module.named_modules() if name.count(".") < 2]

    def shared(parts: dict[str, nn.Module], sources: dict[str, nn.Module]) -> int:
        return sum(name in parts for name, source in sources.items() if kind_of(source))

    pairs = [(root, parts, sources) for root, parts in nested(served) for _, sources in nested(model)]
    root, _, sources = max(pairs, key=lambda pair: shared(*pair[1:]))
    return root, sources
