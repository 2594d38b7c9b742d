"""What every reader of a quantised artefact gives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from samebits.backends.backend import Backend
from samebits.models.model import Model
from samebits.quantisation.layers import Format, QuantisedLayer
from samebits.quantisation.matching import Match


class QuantisedModel(ABC):
    """A reader is a subclass, and a line in `READERS`."""

    backend: Backend
    layers: Sequence[QuantisedLayer]
    """In the order in which they run, as far as the artefact tells."""
    unread: Sequence[str] = ()
    """The names of quantised parts that the reader cannot describe as layers. With any, nothing is cleared."""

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

    @abstractmethod
    def with_float(self, matches: Sequence[Match], folder: Path) -> Backend:
        """This backend with those layers in float: each has its match's `weight` and `bias`, as the recipe would.

        A layer keeps its `input_scale` and the quantisers that it shares. It gets no bias where `match.bias` is None.
        Files go into `folder`.
        """
