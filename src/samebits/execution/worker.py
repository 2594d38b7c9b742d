"""The child's half of `child.py`."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from samebits import ambient, trees
from samebits.backends.served import Served
from samebits.errors import CannotRun, SamebitsError, brief
from samebits.execution.local import LocalExecutor
from samebits.inputs.call import Call
from samebits.models.copying import weights_digest
from samebits.models.loading import load_model
from samebits.models.model import Model


class Worker:
    _side: LocalExecutor

    def __init__(self, connection: Connection, source: str) -> None:
        self._connection, self._source = connection, source
        self._model: Model | None = None
        # The parent loads the same model meanwhile, and reports any error in it.
        with contextlib.suppress(SamebitsError):
            self._model = load_model(source) if source else None

    def _send(self, kind: str, value: object) -> None:
        self._connection.send_bytes(pickle.dumps((kind, value)))

    @contextlib.contextmanager
    def _announce(self, what: str) -> Iterator[None]:
        self._send("setup", what)
        try:
            yield
        finally:
            self._send("setup", None)

    def open(self, content: bytes, example: Call) -> str:
        backend, module = pickle.loads(content)
        model = load_model(module) if module is not None else self._model or load_model(self._source)
        self._side = LocalExecutor(backend, model, example, self._announce)
        return weights_digest(model.module)

    def _portable(self, output: Any) -> Any:
        # The parent has not imported the classes that a user's callable may return.
        return trees.leaves(output) if isinstance(self._side.runner, Served) and self._source else output

    def observe(self, *args: Any) -> object:
        output = self._side.observe(*args)
        return replace(output, value=self._portable(output.value))

    def run(self, call: Call) -> object:
        return self._portable(self._side.run(call))

    def evidence(self) -> object:
        return self._side.evidence()

    def serve(self) -> None:
        while True:
            method, *args = pickle.loads(self._connection.recv_bytes())
            try:
                self._send("result", getattr(self, method)(*args))
            except SamebitsError as error:
                self._send("error", error)
            except Exception as error:
                self._send("error", CannotRun(f"Its child process failed ({brief(error)}): try it from Python."))


if __name__ == "__main__":
    with ambient.seeded(0), contextlib.suppress(EOFError):
        Worker(Connection(int(sys.argv[1])), sys.argv[2]).serve()
