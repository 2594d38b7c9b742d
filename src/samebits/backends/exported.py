"""What backends share that run a graph outside PyTorch: flat tensors in, flat tensors out."""

import contextlib
import logging
import sys
import warnings
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from samebits import ambient, torch_private, trees
from samebits.backends import options as parse
from samebits.backends.conversions import Conversion, Conversions, OpenAxes, as_feed
from samebits.backends.graph import Graph, Outputs, SizeLog
from samebits.backends.matching import match_inputs, match_outputs
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Runner
from samebits.errors import UsageError
from samebits.inputs.call import Call, repeated_rows
from samebits.models.copying import inference_view
from samebits.models.onnx_graph.module import Outline

OTHER_ROUTE = "try another exporter or backend, or give your own export with file="
"""The remedy for a failed conversion, which may be the converter's failing as well as the model's."""


class Flat(nn.Module):
    """The model as exporters want it, with the example call's other arguments as constants."""

    def __init__(self, module: nn.Module, example: Call) -> None:
        super().__init__()
        self.model, self.training = module, False
        self._call = example.with_tensors

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        call = self._call(values)
        return tuple(trees.leaves(self.model(*call.args, **call.kwargs)).values())


def dynamic_shapes(open_axes: OpenAxes) -> Any:
    """The argument of that name for `torch.export` of a `Flat`. An axis whose length the model fixes stays fixed."""
    return (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in open_axes),) if any(open_axes) else None


def export_onnx(flat: Flat, example: trees.Leaves, file: Path, **options: Any) -> None:
    """`torch.onnx.export`, without its chatter."""
    log, passes = logging.getLogger("torch.onnx"), logging.getLogger("onnx_ir")
    with (
        warnings.catch_warnings(action="ignore"),
        ambient.setting(lambda: log.level, log.setLevel, logging.ERROR),
        ambient.setting(lambda: passes.level, passes.setLevel, logging.ERROR),
        torch_private.onnx_log_on_stderr(),
        contextlib.redirect_stdout(sys.stderr),
    ):
        torch.onnx.export(flat, tuple(example.values()), file, input_names=list(example), verbose=False, **options)


class Exported(Runner):
    writes_inputs = keeps_cache = False
    leaves_weights = True
    accepts: ClassVar[dict[str, Parser]] = parse.COMMON | {"file": parse.file}
    opens_every_axis = False
    """Whether a conversion with default settings takes inputs of any size."""

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self.calls = 0
        self._conversions: dict[str, Conversions] = {}
        self._file: Graph | None = None
        self._file_templates: dict[str, Any] = {}
        self._file_sizes = SizeLog()
        self._file_notes: dict[str, None] = {}
        self._per_sample: set[str] = set()
        self._file_matches: dict[object, tuple[dict[str, str], list[str]]] = {}

    @classmethod
    def is_foreign(cls, options: Options) -> bool:
        return "file" in options

    @abstractmethod
    def convert(self, flat: Flat, example: trees.Leaves, open_axes: OpenAxes) -> Graph:
        """Convert the model, and give its inputs the names that they have in `example`."""

    @abstractmethod
    def load_file(self) -> Graph:
        """Load the user's own file."""

    @property
    def work(self) -> str:
        exports = sum(len(conversions.made) for conversions in self._conversions.values())
        return f"{self.calls} calls to {self.options.get('file') or f'{exports} exported graphs'}"

    @property
    def notes(self) -> list[str]:
        if self._file is None:
            return list(dict.fromkeys(note for form in self._conversions.values() for note in form.notes()))
        untested = self._file_sizes.untested(self._file.ports)
        return [*self._file_notes, *([untested] if untested else [])]

    def forward(self, call: Call) -> Any:
        self.calls += 1
        if "file" in self.options:
            return self._forward_file(call)
        if call.form not in self._conversions:
            self._conversions[call.form] = Conversions(self._convert, self.opens_every_axis)
        outputs, template = self._conversions[call.form].run(call)
        found = trees.leaves(outputs)
        return trees.rebuild(template, found.values()) if len(found) == len(trees.leaves(template)) else found

    def _convert(self, call: Call, open_axes: OpenAxes) -> Conversion:
        template = self._template(call)
        # An exporter may change the module and the example. The view has its own buffers, and shares the weights.
        flat = Flat(inference_view(self.module).cpu(), call)
        example = {name: tensor.detach().cpu().clone() for name, tensor in as_feed(call).items()}
        with ambient.uncompiled():
            return Conversion(self.convert(flat, example, open_axes), template, call.describe())

    def _template(self, call: Call) -> Any:
        """The structure that the model returns, which a graph has lost. Its tensors are only shapes."""
        with ambient.uncompiled():
            output = call.copy().on(inference_view(self.module))
        return trees.map_tensors(output, lambda tensor: tensor.new_zeros(()).expand(tensor.shape))

    def _forward_file(self, call: Call) -> Any:
        """The file's outputs in the model's structure, or if it has only some of them, those by the model's paths."""
        if call.form not in self._file_templates:
            self._file_templates[call.form] = self._template(call)
            if trees.lists_samples(self._file_templates[call.form], call.samples):
                self._per_sample.add(call.form)
        template = self._file_templates[call.form]
        if call.rows and call.form in self._per_sample:
            # An exported detector may take one image, and then has the outputs of one entry of the model's list.
            template, self._file = template[:1] * call.rows, self._file or self.load_file()
            if call.rows > 1 and all(port.shape and port.shape[0] == 1 for port in self._file.ports):
                parts = [self._forward_file(alone) for alone in call.split(1)]
                return [entry for part in parts for entry in (part if isinstance(part, list) else [part])]
        outputs, paths = self._run_file(call), trees.leaves(template)
        if not isinstance(self.module, Outline):
            # An ONNX model's outline has one place for a whole sequence, and a PyTorch model one for each tensor.
            outputs = trees.leaves(outputs)
        key = call.form, len(paths), tuple(outputs)
        names, notes = self._file_matches[key] = self._file_matches.get(key) or match_outputs(outputs, paths)
        self._file_notes |= dict.fromkeys(notes)
        matched = {path: outputs[name] for path, name in names.items()}
        return trees.rebuild(template, matched.values()) if len(matched) == len(paths) else matched or outputs

    def _run_file(self, call: Call) -> Outputs:
        graph = self._file = self._file or self.load_file()
        feed, notes = match_inputs(self.module, call, graph.ports, self.options["file"])
        self._file_notes |= dict.fromkeys(notes)
        self._file_sizes.add(feed)
        if graph.accepts(feed):
            return graph.run(feed)
        fixed = {port.shape[0] for port in graph.ports if port.shape}
        size = fixed.pop() if len(fixed) == 1 else None
        if size is None or call.rows is None or not graph.accepts(feed, from_axis=1):
            wanted = ", ".join(f"{port.name} {port.shape}" for port in graph.ports)
            raise UsageError(
                f"{self.options['file']} takes {wanted}, not {call.describe()}: give inputs of that shape."
            )
        # A file with a fixed batch size gets that many samples at a time, the last ones padded with repeats.
        parts = [
            graph.run({name: tensor[rows] if tensor.ndim else tensor for name, tensor in feed.items()})
            for rows in repeated_rows(call.rows, size)
        ]
        columns = zip(*(trees.leaves(part).values() for part in parts), strict=True)
        joined: Outputs = trees.rebuild(parts[0], (torch.cat(column)[: call.rows] for column in columns))
        return joined
