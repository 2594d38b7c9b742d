"""The model's true outputs, and the outputs of simulated backends around them."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient, floats, trees
from samebits.errors import SamebitsError, brief
from samebits.inputs.call import Call
from samebits.models.effects import Buffers, side_effects, state_paths
from samebits.models.weights import HeldModel, Holding
from samebits.reference.attention import AttentionInParts
from samebits.reference.events import Events, WatchedShadow, beyond_range
from samebits.reference.reweighting import Reweighted
from samebits.reference.rounding import Rounding
from samebits.reference.shadow import Shadow
from samebits.reference.widening import Widening


class NoReference(SamebitsError):
    """No float64 run of this model can be trusted."""


@dataclass(frozen=True)
class Truth:
    outputs: trees.Leaves
    """In float64, or as integers."""
    dtypes: dict[str, torch.dtype]
    """What the model itself gives each output, input and buffer."""
    effects: trees.Leaves
    initial: trees.Leaves
    """Every input and buffer before the call."""
    events: Events = field(default_factory=Events)


class Reference:
    def __init__(
        self,
        module: nn.Module,
        cast: torch.dtype | None,
        working: torch.dtype,
        coarsest: float,
        holding: Holding = "private",
    ) -> None:
        """`cast` is the backend's `dtype=`: the weights and inputs are rounded to it first, as they are served."""
        self._held = HeldModel(module, holding, cast)
        self._module, self._cast = self._held.module, cast
        self._original, self._holding = module, holding
        self._buffers = Buffers(self._module)
        self.working, self.coarsest = working, coarsest
        self.work = self.last_work = 0

    @cached_property
    def with_zeroed_padding(self) -> "Reference | None":
        """The model as `nn.TransformerEncoder`'s fast path reads it. None for a model without that path."""
        if not _last_encoder_layers(self._module):
            return None
        twin = Reference(self._original, self._cast, self.working, self.coarsest, self._holding)
        for layer in _last_encoder_layers(twin._module):
            layer.register_forward_hook(_zero_padding, with_kwargs=True)
        return twin

    @cached_property
    def uncast(self) -> "Reference":
        """The weights and inputs as they were given, with the noise of this precision."""
        if self._cast is None:
            return self
        return Reference(
            self._original, None, self.working, max(self.coarsest, floats.epsilon(self._cast)), self._holding
        )

    def lost_in_cast(self, call: Call) -> tuple[str, float] | None:
        """The first input, weight or buffer with a value that the cast makes infinite, and that value."""
        return self._first_lost({f"input {path}": values for path, values in call.tensors.items()}) or self._lost_weight

    @cached_property
    def _lost_weight(self) -> tuple[str, float] | None:
        module = self._original
        weights = {f"weight {name}": values.detach() for name, values in module.named_parameters()}
        return self._first_lost(weights | {f"buffer {name}": values for name, values in module.named_buffers()})

    def _first_lost(self, tensors: trees.Leaves) -> tuple[str, float] | None:
        if self._cast != torch.float16:
            return None
        sizes = ((name, beyond_range(values, self._cast)) for name, values in tensors.items())
        return next(((name, size) for name, size in sizes if size is not None), None)

    def truth(self, call: Call) -> Truth:
        shadow, given = WatchedShadow(self.working), call.to(self._cast)
        outputs, effects = self._run(given, shadow)
        initial = state_paths(given.tensors, self._buffers.initial)
        dtypes = {path: each.dtype for path, each in (initial | outputs).items()}
        before = {path: values.cpu() for path, values in initial.items()}
        return Truth(_wide(outputs, shadow), dtypes, _wide(effects, shadow), before, shadow.events)

    def reweighted(self, call: Call, seed: int) -> trees.Leaves:
        """The float64 outputs, had the weights and inputs been rounded another way."""
        shadow = Reweighted(self.working, seed)
        return _wide(self._run(call.to(self._cast), shadow)[0], shadow)

    def simulate(self, call: Call, seed: int, gain: float = 1.0, coarsest: float | None = None) -> trees.Leaves:
        """Outputs and side effects of one simulated backend."""
        mode = Rounding(self.working, seed, gain, self.coarsest if coarsest is None else coarsest)
        outputs, effects = self._run(call.to(self._cast), mode)
        return {path: each.cpu() for path, each in (outputs | effects).items()}

    def is_repeatable(self, call: Call, truth: Truth) -> bool:
        again = self.truth(call).outputs
        return again.keys() == truth.outputs.keys() and all(close(again[path], truth.outputs[path]) for path in again)

    def _run(self, given: Call, mode: Widening) -> tuple[trees.Leaves, trees.Leaves]:
        used, cuda, held, buffers = given.copy(), torch.backends.cuda, self._held, self._buffers
        if given.procedure and given.procedure.keeps_state:
            # State may lie in any attribute, so each run of a stream starts on a new copy.
            held = HeldModel(self._original, self._holding, self._cast)
            buffers = Buffers(held.module)
        try:
            with (
                held.loaded() as module,
                warnings.catch_warnings(action="ignore"),
                ambient.uncompiled(),
                ambient.unfused(),
                # oneDNN's and cuDNN's fused layers have no float64 form.
                ambient.attribute(torch.backends.mkldnn, "enabled", False),
                ambient.attribute(torch.backends.cudnn, "enabled", False),
                # Fused attention rounds its probabilities to the model's dtype, so the unfused one must too.
                ambient.setting(
                    cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp, True
                ),
                AttentionInParts(),
                mode,
            ):
                output = used.on(module)
        except Exception as error:
            buffers.restore()
            raise NoReference(
                f"the model does not run in float64 ({brief(error)}): name a model that does, such as the plain "
                "PyTorch one, and give what you serve as a backend."
            ) from error
        finally:
            self.work, self.last_work = self.work + mode.work, mode.work
        # An input that was written counts even if it kept its value, since rounding may change it on a backend.
        written = {path: tensor for path, tensor in used.tensors.items() if mode.known(tensor) is not None}
        return trees.leaves(output), state_paths(written, {}) | side_effects(given, used, buffers)


def _wide(tensors: trees.Leaves, shadow: Shadow) -> trees.Leaves:
    return {path: shadow.value(values).cpu() for path, values in tensors.items()}


def _last_encoder_layers(model: nn.Module) -> list[nn.Module]:
    encoders = (each for each in model.modules() if isinstance(each, nn.TransformerEncoder))
    return [each.layers[-1] for each in encoders if getattr(each, "use_nested_tensor", False)]


def _zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    padding = kwargs.get("src_key_padding_mask")
    if padding is None or kwargs.get("src_mask") is not None:
        return output
    return output.masked_fill((padding != 0)[..., None], 0)


def close(first: Tensor, second: Tensor) -> bool:
    """Whether two float64 runs gave the same result, but for their own rounding."""
    if first.shape != second.shape:
        return False
    first, second = floats.real(first), floats.real(second)
    size = first.double().nan_to_num(0, 0, 0).abs()
    return not size.numel() or bool((floats.distance(first, second) <= 1e-10 * (size + size.median())).all())
