"""What the guard and the supervisor share: serve a call, and have a reference run some of its samples again."""

import itertools
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient, torch_private, trees
from samebits.defences.arithmetic.sealing import sealed
from samebits.defences.decoding import Replay, Replays, cache_in, generate_through, unencoded
from samebits.defences.exactness import in_reference_run, with_slope
from samebits.defences.serving import Forward, Serving
from samebits.defences.sharing import Sharing, keeping_input_gradients
from samebits.defences.stamp import ValueStamp
from samebits.errors import CannotRun, UsageError
from samebits.inputs.call import Call
from samebits.models.model import main_device
from samebits.tasks.task import scores as scores_in

Again = Callable[[Tensor], trees.Leaves]
"""From the indices of samples to the reference's outputs for them."""
_LIVE: "weakref.WeakValueDictionary[int, SecondOpinion]" = weakref.WeakValueDictionary()
_SERIAL = itertools.count()
# Nobody may predict which samples are checked, and the caller's random state stays as it is.
_CHANCE = random.SystemRandom()
COUNTING = threading.Lock()
"""Held while a defence adds to its counts."""


class SecondOpinion(Sharing):
    stamp = ValueStamp
    _reference: tuple[Callable[..., Any]]
    """In a tuple it is no submodule, so a backend that casts this module leaves the reference's precision alone."""

    def __init__(self, model: nn.Module, serve: Forward | None, share: float, *others: Forward) -> None:
        """Without `serve`, the model runs as part of this module, on whatever backend runs that.

        `others` are any more backends that hold a copy of the weights.
        """
        if not 0 <= share <= 1:
            raise UsageError(f"A share of {share} is out of range: give a number from 0 to 1.")
        super().__init__(model)
        self.share, self._serve, self._replays = share, serve, Replays()
        self._forwards = others if serve is None else (serve, *others)
        self._servings = [forward for forward in self._forwards if isinstance(forward, Serving)]
        for serving in self._servings:
            serving.load(self.model)
        self._enrol()

    def _enrol(self) -> None:
        self._handle = next(_SERIAL)
        _LIVE[self._handle] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enrol()

    def weights_changed(self) -> None:
        self._replays = Replays()
        for serving in self._servings:
            serving.load(self.model)

    def converted(self) -> None:
        """A backend with a precision of its own keeps the weights from before the cast."""
        for serving in self._servings:
            if "dtype" not in serving.backend.options:
                serving.load(self.model)
        if isinstance(reference := self._reference[0], nn.Module):
            reference.to(main_device(self.model))

    @contextmanager
    def _turn(self, call: Call) -> Iterator[None]:
        """Run a call on the present weights, as it was validated, whatever the caller and other threads have set."""
        device = main_device(self.model).type
        with (
            ambient.LOCK if self._servings else nullcontext(),
            torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext(),
            keeping_input_gradients(call.tensors.values(), {}),
        ):
            self.follow()
            # Before the model runs, since it may write to its buffers.
            for serving in self._servings:
                serving.open(call)
            yield

    def settle(self, served: trees.Leaves, again: Again) -> trees.Leaves:
        """The outputs to give, by path. Those that are left out stay as served."""
        raise NotImplementedError

    def chance(self, samples: int) -> Tensor:
        return torch.tensor([_CHANCE.random() < self.share for _ in range(samples)])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch_private.is_exporting() or (not torch.compiler.is_compiling() and torch_private.jit_is_tracing()):
            raise UsageError("This defence decides while it runs and cannot be exported: give it serve= instead.")
        if torch.compiler.is_dynamo_compiling():
            if self._serve is not None or cache_in(kwargs) or hasattr(self.model, "generation_config"):
                return self._uncompiled(args, kwargs)
            kept = [each.clone() if isinstance(each, Tensor) else each for each in args]
            with keeping_input_gradients(args, kwargs):
                output = self.model(*args, **kwargs)
            return _settle_in_graph(self._handle, output, kept, kwargs)
        return self.model(*args, **kwargs) if in_reference_run() else self._checked(args, kwargs)

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(args, kwargs)
        with self._turn(call):
            # An empty batch has no answer to check, and not every backend takes one.
            return call.on(self.model) if call.rows == 0 else self._settled(*self._served(call))

    _uncompiled = torch.compiler.disable(_checked)

    def _served(self, call: Call) -> tuple[Any, Call, Replay | None]:
        # A model may change its arguments, and the reference needs them as they were.
        kept = call if cache_in(call.kwargs) else call.copy()
        output, replay = self._replays.run(self._serve or (lambda each: each.on(self.model)), call)
        return output, unencoded(kept), replay

    def _again(self, served: trees.Leaves, call: Call, replay: Replay | None) -> Again:
        reference, samples = self._reference[0], len(scores_in(served))

        @torch.no_grad()
        def again(rows: Tensor) -> trees.Leaves:
            if replay is not None:
                return {"logits": replay.logits(reference, served["logits"].shape[1])[rows]}
            if call.rows == samples:
                return trees.leaves(call.take(rows.tolist()).on(reference))
            return {
                path: each[rows]
                for path, each in trees.leaves(call.on(reference)).items()
                if each.shape[:1] == (samples,)
            }

        return again

    def _settled(self, output: Any, call: Call, replay: Replay | None) -> Any:
        served = {"logits": output["logits"]} if replay else trees.leaves(output)
        if not scores_in(served).numel():
            return output
        changed = self.settle(served, self._again(served, call, replay))
        changed = {path: with_slope(values, served[path]) for path, values in changed.items()}
        if replay is None:
            return trees.rebuild(output, (served | changed).values()) if changed else output
        output["logits"] = changed.get("logits", output["logits"])
        return output

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own greedy `generate`, with every step checked."""
        latest: list[Any] = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            latest[:] = self._served(Call(args, kwargs))
            return latest[0]

        def check(scores: Tensor) -> Tensor:
            logits, banned = latest[0]["logits"], scores == -torch.inf
            if ((~banned).sum(1) == 1).all():
                # A forced token, such as a translation's language or the end at the length limit, has no rival.
                return scores
            if not ((scores == logits[:, -1].to(scores)) | banned | scores.isnan()).all():
                raise UsageError("A penalty or bias moves the scores after the model: switch it off, or use sb.exact.")
            again = self._again({"logits": logits}, *latest[1:])

            def last_step(rows: Tensor) -> trees.Leaves:
                return {"logits": again(rows)["logits"][:, -1].to(scores).masked_fill(banned[rows], -torch.inf)}

            settled = self.settle({"logits": scores}, last_step).get("logits", scores)
            if (settled.isnan() & ~scores.isnan()).any():
                raise UsageError("A token cannot be abstained from: choose another fallback.")
            return settled

        if isinstance(self._serve, Serving) and not self._serve.backend.runner.keeps_cache:
            kwargs["use_cache"] = False
        with self._turn(call := Call(args, kwargs)):
            return generate_through(self.model, forward, check, call, elsewhere=self._serve is not None)


def replaced(served: trees.Leaves, rows: Tensor, others: trees.Leaves) -> trees.Leaves:
    """The served outputs with some samples' rows from elsewhere, in a type that holds both: a cast could make a tie."""
    scores, truth, result = scores_in(served), scores_in(others), {}
    if scores.shape[1:] != truth.shape[1:]:
        raise CannotRun(f"The backend gives scores of shape {tuple(scores.shape)}, unlike the model: run compare.")
    # A user's own function may name its outputs otherwise, and the scores must never stay as served.
    others = others | {path: truth for path, each in served.items() if each is scores}
    for path, values in others.items():
        if path in served and values.ndim and values.shape[1:] == served[path].shape[1:] and len(values) == len(rows):
            result[path] = served[path].detach().to(torch.promote_types(served[path].dtype, values.dtype), copy=True)
            result[path][rows] = values.to(result[path])
    return result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _settle_in_graph(handle: int, output: Any, args: Any, kwargs: Any) -> Any:
    def settle(output: Any, args: Any, kwargs: Any) -> Any:
        defence, call = _LIVE[handle], Call(args, kwargs)
        model = defence.model
        with defence._turn(call):
            # The graph has run the model as it was before any change to its layers.
            return defence._settled(output if defence.model is model else call.copy().on(defence.model), call, None)

    return sealed(f"settle {handle}", settle, lambda output, *_: output, (output, args, kwargs), {})
