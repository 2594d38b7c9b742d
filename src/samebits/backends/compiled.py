"""`torch.compile`, with a count of what was compiled and what then ran."""

import ast
import itertools
import types
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn

from samebits import ambient, torch_private
from samebits.backends import options as parse
from samebits.backends.eager import Eager
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence
from samebits.errors import CannotRun, brief
from samebits.inputs.call import Call

_SERIAL = itertools.count()


def _entry(module: nn.Module) -> Callable[..., tuple[Any, bool]]:
    """Call the module, and say whether compiled code made the call."""

    def entry(*args: Any, **kwargs: Any) -> tuple[Any, bool]:
        return module(*args, **kwargs), torch.compiler.is_dynamo_compiling()

    # Dynamo keeps its cache, recompile limit and shape history per code object and name. A fresh one
    # keeps each backend apart from the others and from the caller's own compiled models.
    code = entry.__code__.replace(co_name=f"entry_{next(_SERIAL)}")
    return types.FunctionType(code, entry.__globals__, code.co_name, None, entry.__closure__)


def _config(text: str) -> dict[str, Any]:
    """`name:value+name:value`. A value that is no Python literal is text."""
    config: dict[str, Any] = {}
    for name, colon, value in (each.strip().partition(":") for each in text.split("+")):
        if not (name and colon):
            raise ValueError("name:value, with + between several")
        try:
            config[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            config[name] = value
    return config


class Inductor(Eager):
    summary = "torch.compile with its default compiler"
    is_eager = False
    compiler: ClassVar[str] = "inductor"
    accepts: ClassVar[dict[str, Parser]] = Eager.accepts | {
        "dynamic": parse.switch,
        "mode": parse.choice("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        "partial": parse.switch,
        "compiler": parse.choice("eager", "aot_eager", "aot_eager_decomp_partition", "inductor"),
        "config": _config,
    }

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self._compiled = torch.compile(_entry(module), backend=self._compile, dynamic=options.get("dynamic"))
        self._graphs = self._kernels = self._executions = self._breaks = 0
        self._fallback: str | None = None
        self._compiling: ExitStack | None = None
        self._shapes: dict[tuple[str, ...], set[str]] = {}

    def _compile(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        settings = (self.options.get(key) for key in ("mode", "dynamic", "config"))
        compiler = torch_private.graph_compiler(self.options.get("compiler", self.compiler), *settings)
        before = torch_private.kernels_generated()
        self._begin_compiling()
        compiled = compiler(graph, examples)
        self._graphs += 1
        self._kernels += torch_private.kernels_generated() - before

        def counted(*args: Any) -> Any:
            self._end_compiling()
            self._executions += 1
            return compiled(*args)

        return counted

    def _begin_compiling(self) -> None:
        if self._compiling is None:
            self._compiling = ExitStack()
            self._compiling.enter_context(self.announce("Compiling"))

    def _end_compiling(self) -> None:
        if self._compiling is not None:
            self._compiling.close()
            self._compiling = None

    def forward(self, call: Call) -> Any:
        # Another thread's eager backend switches the compiler off while it runs.
        with ambient.LOCK:
            return self._counted(call)

    def _counted(self, call: Call) -> Any:
        self.calls += 1
        shapes = self._shapes.setdefault(tuple(call.tensors), set())
        if len(shapes) < 2 and call.describe() not in shapes:
            # Tracing comes before the compiler is called, and on a large model it must not pass for a hang.
            shapes.add(call.describe())
            self._begin_compiling()
        breaks, executions = torch_private.graph_breaks(), self._executions
        skips = torch_private.cudagraph_skips()
        try:
            with self.settings():
                output, traced = self._compiled(*call.args, **call.kwargs)
        except Exception as error:
            if torch_private.is_compiler_error(error):
                raise CannotRun(f"Compiling failed ({brief(error)}): rewrite that part of the model.") from None
            raise
        finally:
            self._end_compiling()
        reasons = [reason for reason, count in torch_private.graph_breaks().items() if count > breaks.get(reason, 0)]
        self._breaks += len(reasons)
        skipped = torch_private.cudagraph_skips() > skips
        self._fallback = self._fallback or self._shortfall(self._executions - executions, traced, reasons, skipped)
        return output

    def _shortfall(self, executed: int, traced: bool, breaks: list[str], skipped_capture: bool) -> str | None:
        """Why the last call, in which `executed` compiled graphs ran, does not show the compiler at work."""
        if not executed:
            cause = f"the graph broke at: {_first_line(breaks[0])}" if breaks else "its recompile limit was reached"
            return (
                f"call {self.calls} ran uncompiled. Either {cause}, compiling failed quietly, or it is switched off: "
                "run with TORCH_LOGS=dynamo, and unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_SUPPRESS_ERRORS."
            )
        if (breaks or executed > 1 or not traced) and not self.options.get("partial"):
            cause = f" ({_first_line(breaks[0])})" if breaks else ""
            return (
                f"a graph break left part of the model uncompiled{cause}: remove it, "
                "or add partial=on if that is how you serve it."
            )
        return "no CUDA graph was captured: run with TORCH_LOGS=perf_hints to see why." if skipped_capture else None

    def evidence(self) -> Evidence:
        plain = super().evidence()
        shapes = {None: "static until they vary", True: "dynamic", False: "static"}[self.options.get("dynamic")]
        return replace(
            plain,
            work=f"{self._graphs} graphs with {self._kernels} kernels compiled, run {self._executions} times",
            details=plain.details | {"graph breaks": str(self._breaks), "shapes": shapes},
            fallback=plain.fallback or self._fallback,
        )


def _first_line(reason: str) -> str:
    return reason.strip().partition("\n")[0]
