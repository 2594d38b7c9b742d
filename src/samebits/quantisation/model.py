"""What every reader of a quantised artefact gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from samebits.backends.backend import Backend
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.quantisation.flaws import Flaw
from samebits.quantisation.layers import Format, QuantisedLayer
from samebits.quantisation.matching import Match
from samebits.quantisation.range_checks import Activation, around_layers


class QuantisedModel(ABC):
    """A reader is a subclass, and a line in `READERS`."""

    backend: Backend
    layers: Sequence[QuantisedLayer]
    """In the order in which they run, as far as the artefact tells."""
    unread: Sequence[str] = ()
    """The names of quantised parts that the reader cannot describe as layers. With any, nothing is cleared."""
    flaws: Sequence[Flaw] = ()
    """Where the artefact contradicts itself."""
    precision = torch.float32
    """The lowest in which it stores or computes what it has not quantised."""

    @classmethod
    @abstractmethod
    def open(cls, backend: Backend, model: Model) -> "QuantisedModel | None":
        """None unless the backend holds this reader's kind of artefact, and that is quantised.

        It raises `CannotRun`, with the format's name, for a quantised format that it does not know.
        """

    @property
    def format(self) -> Format:
        """The coarsest among its layers."""
        formats = {layer.format for layer in self.layers}
        return "int4" if "int4" in formats else "fp8" if "fp8" in formats else "int8"

    @abstractmethod
    def recipe(self, names: Sequence[str]) -> str:
        """The quantiser's own argument that keeps these layers in float."""

    def instructions(self, names: Sequence[str]) -> str:
        """The recipe, with whatever else the runtime needs to leave these layers in float."""
        return self.recipe(names)

    @abstractmethod
    def with_float(self, matches: Sequence[Match], folder: Path) -> Backend:
        """This backend with those layers in float: each has its match's `weight` and `bias`, as the recipe would.

        A layer keeps its `input_scale` and the quantisers that it shares. It gets no bias where `match.bias` is None.
        Files go into `folder`.
        """

    @abstractmethod
    def unquantised(self, matches: Sequence[Match], module: nn.Module, folder: Path) -> tuple[Backend, float]:
        """With every layer in float, and as few other quantisers as the reader can leave.

        The number is the relative error that those may cause.
        """

    def activations(self, matches: Sequence[Match], model: Model, call: Call, folder: Path) -> Iterable[Activation]:
        """What each static quantiser gets on this call while all else is in float."""
        return around_layers(matches)

    def float_flaws(self, matches: Sequence[Match], module: nn.Module) -> list[Flaw]:
        """Where to blame an artefact that does not give the model's outputs even without its quantisers."""
        return []

    def layer_inputs(self, matches: Sequence[Match], model: Model, call: Call, folder: Path) -> dict[Match, Tensor]:
        """What each layer gets on the call's first pass while all is in float, if the reader can show that."""
        return {}
