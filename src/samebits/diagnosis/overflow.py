"""For a float16 model that overflows, find the fewest layers to keep in float32.

A float32 run shows which modules compute with values beyond float16's range. All of them are kept at first, and then
each is given back to float16 if the outputs stay as good. A comparison on all the inputs has the last word.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from samebits import floats, torch_private
from samebits.backends.backend import Backend
from samebits.diagnosis.choosing import Inputs
from samebits.diagnosis.results import KeptLayers
from samebits.diagnosis.tapping import Forward, flat, tapped
from samebits.diagnosis.trials import BackendUnderTest
from samebits.diagnosis.visits import run_plainly
from samebits.errors import CannotRun
from samebits.inputs.call import Call
from samebits.models.copying import private_copy
from samebits.models.model import Model
from samebits.reference.events import beyond_range

_MOST_ROUNDS = 4
_RUINED = 0.1
"""The relative error from which outputs count as harmed, however many layers are kept."""
_CODE = '''import copy
import torch

def to_float16(model):
    """Call this on the float32 model, in place of model.half()."""
    keep_in_float32 = {names!r}

    def cast(value, dtype):
        if type(value) in (tuple, list):
            return type(value)(cast(item, dtype) for item in value)
        if type(value) is dict:
            return {{key: cast(item, dtype) for key, item in value.items()}}
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    def cast_inputs(layer, dtype):
        layer.register_forward_pre_hook(lambda _, args, kwargs: cast((args, kwargs), dtype), with_kwargs=True)

    kept = {{name: copy.deepcopy(model.get_submodule(name)) for name in keep_in_float32}}
{cast}
    # A kept layer's output stays in float32 until it reaches a layer with float16 weights.
    for layer in model.modules():
        if layer is not model and list(layer.parameters(recurse=False)):
            cast_inputs(layer, torch.float16)
    for name, layer in kept.items():
        cast_inputs(layer, torch.float32)
        model.set_submodule(name, layer)
    cast_inputs(model, torch.{inputs})
    return model'''
_CAST = "    model.half()"
_CAST_PRETRAINED = """    stored = model.state_dict()
    computed = {name: buffer for name, buffer in model.named_buffers() if name not in stored}
    model.half()
    for name, buffer in computed.items():  # from_pretrained leaves these in float32 too
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)"""


@dataclass
class _Ranges:
    """A tap that notes which modules' own operators take or give values that float16 cannot hold."""

    stack: list[str] = field(default_factory=list)
    beyond: dict[str, None] = field(default_factory=dict)
    last_finished: str = ""

    def visit(self, name: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.stack.append(name)
        output = forward(*args, **kwargs)
        self.last_finished = self.stack.pop()
        return output

    def note(self, operands: Any, results: Any) -> None:
        too_large_before = _too_large(operands)
        if too_large_before or _too_large(results):
            self.beyond[self.stack[-1] if self.stack else ""] = None
            if not too_large_before:
                # Code between layers runs in float32 if the layer before it hands it float32.
                self.beyond[self.last_finished] = None


class _Watching(torch_private.OperatorMode):
    def __init__(self, ranges: _Ranges) -> None:
        super().__init__()
        self._ranges = ranges

    def dispatch(self, func: torch_private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = func(*args, **kwargs)
        if "empty" not in func.__name__:
            self._ranges.note(args, results)
        return results


def _too_large(value: Any) -> bool:
    return any(beyond_range(tensor, torch.float16) is not None for tensor in flat(value))


def _outermost(names: Sequence[str]) -> list[str]:
    return [name for name in names if not any(name.startswith(f"{other}.") for other in names)]


class _Search:
    """Tries sets of layers eagerly, on the calls that are known to overflow."""

    def __init__(self, model: nn.Module, check_time: Callable[[], None]) -> None:
        self._model, self._check_time, self._ranges = private_copy(model, torch.float32), check_time, _Ranges()
        self._expected: list[tuple[Call, list[Tensor]]] = []

    def add(self, call: Call) -> None:
        call, self._ranges.last_finished = call.to(torch.float32), ""
        watched = tapped(self._model, self._ranges)
        with torch.no_grad(), _Watching(self._ranges):
            self._expected.append((call, flat(run_plainly(watched, call))))

    @property
    def overflows(self) -> bool:
        return bool(self._ranges.beyond)

    def code(self, names: Sequence[str]) -> str:
        wide_inputs = any(_too_large(call.tensors) for call, _ in self._expected)
        cast = _CAST_PRETRAINED if hasattr(self._model, "config") else _CAST
        return _CODE.format(names=_outermost(names), cast=cast, inputs="float32" if wide_inputs else "float16")

    def converted(self, names: Sequence[str]) -> nn.Module:
        """By the very lines that the user will paste."""
        scope: dict[str, Any] = {}
        exec(self.code(names), scope)
        converted: nn.Module = scope["to_float16"](private_copy(self._model))
        return converted

    def error(self, names: Sequence[str]) -> float:
        """The largest relative error of an output, with these layers in float32."""
        self._check_time()
        model = self.converted(names)
        try:
            with torch.no_grad():
                runs = [(flat(run_plainly(model, call)), expected) for call, expected in self._expected]
        except RuntimeError:
            # Code between the layers got one operand in each precision.
            return math.inf
        return max(_relative_error(*pair) for run in runs for pair in zip(*run, strict=True))

    def _widenings(self) -> Iterator[list[str]]:
        """The modules with large values, and then with their parents too, a level at a time."""
        names, earlier = [name for name in self._ranges.beyond if name], None
        while names and names != earlier:
            yield names
            parents = (name.rpartition(".")[0] for name in names)
            names, earlier = list(dict.fromkeys([*names, *filter(None, parents)])), names

    def fewest(self) -> list[str]:
        """Layers of which none can be left out."""
        for names in self._widenings():
            if (error := self.error(names)) < _RUINED:
                break
        else:
            raise CannotRun("no set of layers holds the large values: use bfloat16 or float32 for the whole model.")
        allowed = max(4 * error, 8 * floats.epsilon(torch.float16))
        sizes = {name: sum(map(torch.numel, self._model.get_submodule(name).parameters())) for name in names}
        # Parents go before their children, and large layers before small ones.
        for name in sorted(names, key=lambda name: (-sizes[name], name.count("."))):
            rest = [other for other in names if other != name]
            if _outermost(rest) == _outermost(names) or self.error(rest) <= allowed:
                names = rest
        return _outermost(names)


def _relative_error(got: Tensor, expected: Tensor) -> float:
    if got.shape != expected.shape:
        return math.inf
    finite = expected.isfinite()
    error = (got.double() - expected)[finite].norm() / expected[finite].double().norm().clamp(min=1e-30)
    return float(error.nan_to_num(math.inf))


def keep_in_float32(model: Model, suspect: BackendUnderTest, call: Call, source: Inputs) -> KeptLayers | None:
    """`call` shows the suspect's fault. None if no value in it is too large, so that the fault is another one."""
    search = _Search(model.module, suspect.lab.check_time)
    search.add(call)
    if not search.overflows:
        return None
    # The converted model casts for itself, and its reference must round each layer in that layer's own precision.
    options = {key: value for key, value in suspect.options.items() if key != "dtype"}
    backends = Backend.parse("eager"), Backend(f"{suspect.label} with those layers", suspect.runner, options)
    tried: list[list[str]] = []
    while len(tried) < _MOST_ROUNDS and (names := search.fewest()) not in tried:
        if not names:
            return None
        tried.append(names)
        comparison = source.compare_again(*backends, replace(model, module=search.converted(names)))
        if not comparison.faults:
            break
        search.add(source.calls_with(comparison.faults[0].sample or 0, {})[-1])
    names, met = tried[-1], comparison.verdict in ("identical", "rounding") and not comparison.nan_samples
    outcome = comparison.pairs[0].summary
    if met:
        outcome = f"Where it overflowed, its outputs are now within {search.error(names):.2%} of float32's."
    return KeptLayers("float32", names, search.code(names), "no fault", met, comparison.samples, outcome)
