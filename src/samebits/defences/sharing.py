"""A defence that runs the caller's own weights, so that it never serves old ones or a mixture."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from samebits import ambient, torch_private
from samebits.defences.stamp import LayoutStamp, ValueStamp
from samebits.errors import UsageError
from samebits.models.copying import Wrapper, inference_view


def shared_view(module: nn.Module) -> nn.Module:
    """A copy in eval mode on the original's state dict: whatever is loaded or assigned to either is in both."""
    with torch.inference_mode(False):
        view = inference_view(module)
    for original, part in zip(module.modules(), view.modules(), strict=True):
        torch_private.share_state(part, original)
    return view


def keeping_input_gradients(args: Iterable[Any], kwargs: Mapping[str, Any]) -> torch.set_grad_enabled:
    """Gradients stay on only if an argument wants one. The caller's weights may, but a defence is for inference."""
    wanted = any(isinstance(value, Tensor) and value.requires_grad for value in (*args, *kwargs.values()))
    return torch.set_grad_enabled(wanted and torch.is_grad_enabled())


class Sharing(Wrapper):
    """`model` is a view of the caller's model, until this module is cast or moved and gets weights of its own."""

    stamp: ClassVar[type[LayoutStamp]] = LayoutStamp
    """What must stay as it is. New values need no action unless the defence has derived something from the old."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        # In a tuple it is no submodule. A copy of this module has none.
        self._sources: tuple[nn.Module, ...] = (source,)
        self.model, self.training, self._parted = self.view_of(source), False, False
        self._take_stamps()

    @property
    def source(self) -> nn.Module:
        """The model whose weights this module serves."""
        return self._sources[0] if self._sources and not self._parted else self.model

    def view_of(self, source: nn.Module) -> nn.Module:
        return shared_view(source)

    def weights_changed(self) -> None:
        """Renew whatever was derived from the old weights, or raise."""

    def converted(self) -> None:
        """The same, after this module itself was cast or moved."""

    def follow(self) -> None:
        """Catch up with any change to the weights, or refuse to go on. Every call begins with this."""
        if torch.compiler.is_dynamo_compiling() or torch_private.is_exporting():
            return
        if all(stamp.holds() for stamp in self._stamps):
            return
        with ambient.LOCK:
            if self._sources and not self._stamps[1].holds():
                if self._parted:
                    raise UsageError(
                        "The model's weights changed after its defence was cast or moved: apply the defence again."
                    )
                self.model = self.view_of(self.source)
            self.weights_changed()
            self._take_stamps()

    def _take_stamps(self) -> None:
        if self._parted:
            self._stamps = [self.stamp(self.model), *map(ValueStamp, self._sources)]
        else:
            self._stamps = [self.stamp(self.model, *self._sources), *map(self.stamp, self._sources)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """PyTorch's `to`, `half`, `cuda` and the like, which must leave the caller's model as it is."""
        self.follow()
        kinds = {(tensor.dtype, tensor.device) for tensor in (*self.model.parameters(), *self.model.buffers())}
        probes = [fn(torch.empty(0, dtype=dtype, device=device)) for dtype, device in kinds]
        if converts := [(probe.dtype, probe.device) for probe in probes] != list(kinds):
            self.model, self._parted = inference_view(self.model), True
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if converts:
            self.converted()
        self._take_stamps()
        return self

    def model_attribute(self, name: str) -> Any:
        """For a defence that stands in for the model, an attribute that it lacks itself."""
        if name.startswith("_") or name == "model":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        self.follow()
        return getattr(self.model, name)

    def __getstate__(self) -> dict[str, Any]:
        self.follow()
        return {**super().__getstate__(), "_sources": (), "_stamps": []}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._take_stamps()
