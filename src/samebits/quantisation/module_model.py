"""A served PyTorch module whose layers a library, or its author, has quantised."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient
from samebits.backends.backend import Backend
from samebits.backends.served import Served, served_object
from samebits.errors import CannotRun, printable
from samebits.models.copying import inference_view, private_copy
from samebits.models.model import Model, main_device, main_dtype
from samebits.models.quantised_parts import quantised_parts, quantiser_of
from samebits.quantisation.layers import Format, QuantisedLayer
from samebits.quantisation.matching import Match
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.module_layers import float_layer
from samebits.quantisation.module_libraries import LIBRARIES, UnknownFormat, UnknownWidth, kind_of
from samebits.quantisation.module_probing import probe_layer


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
        if not (backend.format or quantised_parts(served)):
            return None
        root, sources = _common_root(served, inference_view(model.module))
        opened = cls(backend, served, root, sources)
        opened._read(backend.format)
        return opened if opened.layers else None

    @property
    def parts(self) -> dict[str, nn.Module]:
        return dict(self.served.get_submodule(self.root).named_modules())

    def _read(self, declared: Any) -> None:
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
            elif declared and is_layer and name not in known and (name in converted or not self._is_float(name, known)):
                self._probe(name, part, declared)
        outside = quantised_parts(self.served).keys() - {f"{self.root}.{name}".strip(".") for name in converted}
        self.unread += sorted(outside)

    def _is_float(self, name: str, known: object) -> bool:
        """Beside a library's layers, one that kept its class was left in float, whatever its weights now are."""
        part: Any = self.served.get_submodule(self.root).get_submodule(name)
        source: Any = self.sources[name]
        if type(part) is not type(source) or part._forward_pre_hooks or part._forward_hooks or "forward" in vars(part):
            return False
        return bool(known) or (type(part.weight) is type(source.weight) and same_values(part.weight, source.weight))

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

    def altered(self) -> Iterator[str]:
        """The names of the tensors outside its quantised layers that are not the model's."""
        quantised = {layer.name for layer in self.layers} | set(self.unread)
        parts = self.parts
        skipped = {inner for name in quantised & parts.keys() for inner in parts[name].modules()}
        for name, part in parts.items():
            if part not in skipped and name in self.sources:
                theirs = _own_tensors(self.sources[name])
                for key, tensor in _own_tensors(part).items():
                    if key in theirs and not same_values(tensor, theirs[key]):
                        yield f"{name}.{key}".lstrip(".")

    def recipe(self, names: Sequence[str]) -> str:
        parts, quantised = self.parts, {layer.name for layer in self.layers}
        library = LIBRARIES.get(str(quantiser_of(parts[self.layers[0].name])))
        if library is None:
            return f"keep_in_float={list(names)}"
        every = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)
        classes = tuple(kind for kind in every if any(isinstance(self.sources.get(name), kind) for name in quantised))
        already = [name for name, part in parts.items() if isinstance(part, classes) and name not in quantised]
        return library.recipe([*names, *already], [kind.__name__ for kind in classes])

    def with_float(self, matches: Sequence[Match], folder: Path) -> Backend:
        holder = nn.ModuleList([private_copy(self.served, share=True)])
        root, replacements = holder[0].get_submodule(self.root), {}
        for match in matches:
            part, scale = root.get_submodule(match.layer.name), match.layer.input_scale
            layer = float_layer(
                self.sources[match.layer.name], match.weight * (1 if scale is None else scale), match.bias
            )
            replacements[part] = layer.to(main_device(self.served), self._dtype(match.layer.name))
        for name, part in list(holder.named_modules(remove_duplicate=False)):
            if part in replacements:
                holder.set_submodule(name, replacements[part])
        return replace(self.backend, options=self.backend.options | {"call": holder[0]})

    def _dtype(self, name: str) -> torch.dtype:
        """The precision in which the served module computes around that layer."""
        source: Any = self.sources[name]
        dtype: torch.dtype = self.probed.get(name) or main_dtype(self.served) or source.weight.dtype
        return dtype


def _own_tensors(part: nn.Module) -> dict[str, Tensor]:
    return dict([*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)])


def same_values(served: Tensor, own: Tensor) -> bool:
    """Whether one is the other, or the other cast to its precision."""
    served, own = served.detach().cpu(), own.detach().cpu()
    coarser = min(served.dtype, own.dtype, key=lambda dtype: dtype.itemsize)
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
