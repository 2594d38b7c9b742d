"""Run a copy of a quantised file that returns inner values, which the model has no names for."""

import contextlib

import torch
from torch import Tensor

from samebits.backends.backend import Backend
from samebits.backends.exported import Exported
from samebits.backends.matching import match_inputs
from samebits.execution.own_file import module_for
from samebits.inputs.call import Call, repeated_rows
from samebits.models.model import Model


def file_outputs(backend: Backend, model: Model, call: Call) -> list[Tensor]:
    """All that the file returns for the first pass that the call makes."""
    module = module_for(backend, model)
    runner = backend.runner(module, backend.options, backend.options.get("dtype", torch.int8))
    assert isinstance(runner, Exported)
    runner.announce = contextlib.nullcontext
    graph = runner.load_file()
    feed, _ = match_inputs(module, call.first_pass({}), graph.ports, backend.options["file"])
    for port in graph.ports:
        if port.shape and (size := port.shape[0]):
            feed[port.name] = feed[port.name][repeated_rows(len(feed[port.name]), size)[0]]
    return list(graph.run(feed).values())
