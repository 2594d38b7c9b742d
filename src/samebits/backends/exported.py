"""What backends share that run a graph outside PyTorch: flat tensors in, flat tensors out."""

import contextlib
import inspect
import logging
import sys
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from samebits import ambient, torch_private, trees
from samebits.backends import options as parse
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Runner
from samebits.errors import UsageError
from samebits.inputs.call import Call, repeated_rows
from samebits.models.copying import private_copy, signature_of
from samebits.models.effects import Buffers


@dataclass(frozen=True)
class Port:
    """One input of a graph. None in `shape` is an axis of any length."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: torch.dtype

    def fits(self, tensor: Tensor, from_axis: int = 0) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape[from_axis:], tensor.shape[from_axis:], strict=False)
        return len(self.shape) == tensor.ndim and all(want in (None, have) for want, have in sizes)


@dataclass(frozen=True)
class Graph:
    """A loaded graph. `run` maps inputs by name to outputs by name."""

    ports: Sequence[Port]
    run: Callable[[trees.Leaves], trees.Leaves]
    holds_for: Callable[[Call], bool] = lambda call: True
    """Whether the conditions on shapes under which the model was traced hold for a call."""


class Flat(nn.Module):
    """The model as exporters want it, with the example call's other arguments as constants."""

    def __init__(self, module: nn.Module, example: Call) -> None:
        super().__init__()
        self.model, self.training = module, False
        self._call = example.with_tensors

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        call = self._call(values)
        return tuple(trees.leaves(self.model(*call.args, **call.kwargs)).values())


def input_names(call: Call) -> list[str]:
    return [f"input_{place}" for place in range(len(call.tensors))]


def export_onnx(flat: Flat, example: tuple[Tensor, ...], file: Path, **options: Any) -> Any:
    """`torch.onnx.export`, without its chatter."""
    log, passes = logging.getLogger("torch.onnx"), logging.getLogger("onnx_ir")
    with (
        warnings.catch_warnings(action="ignore"),
        ambient.setting(lambda: log.level, log.setLevel, logging.ERROR),
        ambient.setting(lambda: passes.level, passes.setLevel, logging.ERROR),
        torch_private.onnx_log_on_stderr(),
        contextlib.redirect_stdout(sys.stderr),
    ):
        return torch.onnx.export(flat, example, file, verbose=False, **options)


def by_name(names: Iterable[str], outputs: Iterable[Tensor]) -> trees.Leaves:
    """A graph that returns one tensor twice may give both outputs the same name."""
    named: trees.Leaves = {}
    for name, output in zip(names, outputs, strict=True):
        named[f"{name} {len(named)}" if name in named else name] = output
    return named


class Exported(Runner):
    writes_inputs = keeps_cache = False
    accepts: ClassVar[dict[str, Parser]] = parse.COMMON | {"file": parse.file}

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self.calls = 0
        self.graphs: dict[str, list[Graph]] = {}
        self._templates: dict[str, Any] = {}
        self._own: Graph | None = None

    @classmethod
    def is_foreign(cls, options: Options) -> bool:
        return "file" in options

    @abstractmethod
    def convert(self, call: Call) -> Graph:
        """Export the model for calls like this one, naming the inputs by `input_names`."""

    @abstractmethod
    def load_file(self) -> Graph:
        """Load the user's own file."""

    @property
    def work(self) -> str:
        exports = sum(map(len, self.graphs.values()))
        return f"{self.calls} calls to {self.options.get('file') or f'{exports} exported graphs'}"

    def flat(self, call: Call) -> tuple[Flat, tuple[Tensor, ...]]:
        """A model and an example for an exporter, which may change both."""
        example = tuple(tensor.detach().cpu().clone() for tensor in call.tensors.values())
        return Flat(private_copy(self.module, device=torch.device("cpu")), call), example

    def forward(self, call: Call) -> Any:
        template = self._template(call)
        self.calls += 1
        if "file" in self.options:
            outputs = self._run_file(call)
        else:
            feed = dict(zip(input_names(call), call.tensors.values(), strict=True))
            known = self.graphs.setdefault(call.form, [])
            fitting = (graph for graph in known if all(port.fits(feed[port.name]) for port in graph.ports))
            graph = next((graph for graph in fitting if graph.holds_for(call)), None)
            if graph is None:
                with ambient.uncompiled():
                    known.append(graph := self.convert(call))
            outputs = graph.run({port.name: feed[port.name] for port in graph.ports})
        paths = list(trees.leaves(template))
        if len(paths) != len(outputs):
            return outputs
        return trees.rebuild(template, trees.align(outputs, paths).values())

    def _template(self, call: Call) -> Any:
        """The structure that the model returns, which a graph has lost."""
        if call.form not in self._templates:
            buffers, example = Buffers(self.module), call.copy()
            with ambient.uncompiled():
                self._templates[call.form] = self.module(*example.args, **example.kwargs)
            buffers.restore()
        return self._templates[call.form]

    def _run_file(self, call: Call) -> trees.Leaves:
        graph = self._own = self._own or self.load_file()
        feed = self._matched(call, graph.ports)
        if all(port.fits(feed[port.name]) for port in graph.ports):
            return graph.run(feed)
        fixed = {port.shape[0] for port in graph.ports if port.shape}
        size = fixed.pop() if len(fixed) == 1 else None
        if size is None or call.rows is None or not all(port.fits(feed[port.name], 1) for port in graph.ports):
            wanted = ", ".join(f"{port.name} {port.shape}" for port in graph.ports)
            raise UsageError(
                f"{self.options['file']} takes {wanted}, not {call.describe()}: give inputs of that shape."
            )
        # A file with a fixed batch size gets that many samples at a time, the last ones padded with repeats.
        chunks = repeated_rows(call.rows, size)
        parts = [graph.run({name: each[rows] if each.ndim else each for name, each in feed.items()}) for rows in chunks]
        return {name: torch.cat([part[name] for part in parts])[: call.rows] for name in parts[0]}

    def _matched(self, call: Call, ports: Sequence[Port]) -> trees.Leaves:
        """The call's tensors under the file's input names: by parameter name, or else in the signature's order."""
        try:
            signature = inspect.signature(signature_of(self.module))
            given = trees.tensors(signature.bind(*call.args, **call.kwargs).arguments)
        except (TypeError, ValueError):
            given = call.tensors
        names = [port.name for port in ports]
        by_keyword = {path.rpartition(".")[2]: tensor for path, tensor in given.items()}
        feed = by_keyword if set(names) <= set(by_keyword) else trees.align(given, names)
        if not set(names) <= set(feed):
            raise UsageError(
                f"{self.options['file']} takes {', '.join(names)}, but the call has {', '.join(given)}: "
                "give one tensor for each of its inputs."
            )
        return {port.name: feed[port.name].to(port.dtype) for port in ports}
