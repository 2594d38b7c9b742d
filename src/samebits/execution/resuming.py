"""A side that keeps each batch's outputs on disk, and takes them from there after an interruption."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from samebits import floats
from samebits.archive import Reader, Stored
from samebits.backends.runner import Evidence
from samebits.checkpoint import Checkpoint, Pieces
from samebits.execution.executor import Executor
from samebits.inputs.call import Call
from samebits.tasks.driving import Output


@dataclass(frozen=True)
class _Piece:
    outputs: dict[str, Stored]
    effects: dict[str, Stored]


def piece_name(call: Call, sizes: Sequence[int] | None) -> str:
    return f"{call.digest[:32]}-{len(sizes or ())}"


def _read(reader: Reader) -> Output:
    piece = reader.parse(_Piece, reader.content)
    return Output(reader.get_all(piece.outputs), reader.get_all(piece.effects))


class ResumingExecutor:
    """The first call always runs. That shows the backend at work, and its bits show that it is the same as before."""

    def __init__(self, side: Executor, checkpoint: Checkpoint, circumstances: object) -> None:
        self.backend, self._side = side.backend, side
        self._checkpoint, self._circumstances = checkpoint, circumstances
        self.pieces: Pieces | None = None
        self._first, self._reused = "", 0

    def observe(self, call: Call, sizes: Sequence[int] | None = None, samples: Sequence[int] = ()) -> Output:
        name = piece_name(call, sizes)
        if self.pieces is not None and (kept := self.pieces.load(name, _read)):
            self._reused += 1
            return kept
        observation = self._side.observe(call, sizes)
        outputs = observation.leaves
        if self.pieces is None:
            self._first, bits = name, [floats.digest(each) for each in outputs.values()]
            self.pieces = self._checkpoint.part(self.backend.label, self._circumstances, name, bits)
        # Once it has fallen back, its outputs must not come back later as the backend's own.
        elif name != self._first and (evidence := self._side.evidence()) and not evidence.fallback:
            if observation.overwritten:
                return observation
            self.pieces.save(name, lambda writer: _Piece(writer.put_all(outputs), writer.put_all(observation.effects)))
        return observation

    def run(self, call: Call) -> Any:
        return self._side.run(call)

    def evidence(self) -> Evidence | None:
        evidence = self._side.evidence()
        if evidence and self._reused:
            return replace(evidence, work=f"{evidence.work}, and {self._reused} batches resumed")
        return evidence

    def close(self) -> None:
        self._side.close()
