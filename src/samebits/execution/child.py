"""A side in a child process: it can die or hang there, and can start with another instruction set."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from samebits import progress
from samebits.backends.backend import Backend
from samebits.backends.runner import Evidence
from samebits.errors import CannotRun, Crashed, SamebitsError, UsageError, brief
from samebits.inputs.call import Call
from samebits.models.copying import weights_digest
from samebits.models.model import Model
from samebits.reaping import Reaper
from samebits.tasks.driving import Output

# Each library reads its variable once, at start-up.
_ISA_VARIABLES = {
    "ATEN_CPU_CAPABILITY": {"default": "default", "avx2": "avx2", "avx512": "avx512"},
    "ONEDNN_MAX_CPU_ISA": {"default": "SSE41", "avx2": "AVX2", "avx512": "ALL"},
    "MKL_ENABLE_INSTRUCTIONS": {"default": "SSE4_2", "avx2": "AVX2", "avx512": "AVX512"},
    "OPENBLAS_CORETYPE": {"default": "Nehalem", "avx2": "Haswell", "avx512": "SkylakeX"},
    "BLIS_ARCH_TYPE": {"default": "5", "avx2": "3", "avx512": "0"},  # penryn, haswell, skx
}
_SETUP_ALLOWANCE = 10
"""Starting, loading and compiling may take this many times the limit on a call."""


class ChildExecutor:
    """Starts at once, so that its imports overlap the parent's work. `open` it before use."""

    def __init__(self, backend: Backend, source: str | None, timeout: Callable[[], float]) -> None:
        self.backend, self._timeout = backend, timeout
        self._evidence: Evidence | None = None
        isa = backend.options.get("isa")
        variables = {name: values[isa] for name, values in _ISA_VARIABLES.items() if isa}
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "samebits.execution.worker", str(theirs.fileno()), source or ""],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._reaper: Reaper | None = Reaper([-self._process.pid])

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def open(self, model: Model, example: Call) -> None:
        """Give the child a fresh runner. It builds the model from its MODEL string if it has one."""
        try:
            content = cloudpickle.dumps((self.backend, None if model.source else model.module))
        except Exception as error:
            raise UsageError(
                f"{self.backend.label} runs in a child process, and the model cannot be sent there ({brief(error)}): "
                "name it as file.py:name."
            ) from None
        digest = self._ask("open", content, example.copy(), setup=f"Starting {self.backend.label}")
        if digest != weights_digest(model.module):
            raise UsageError(
                f"{model.name} has other weights each time it is built: load them from a file or seed them."
            )

    def observe(self, call: Call, sizes: Sequence[int] | None = None, samples: Sequence[int] = ()) -> Output:
        observation: Output = self._ask("observe", call.copy(), sizes)
        return observation

    def run(self, call: Call) -> Any:
        return self._ask("run", call.copy())

    def evidence(self) -> Evidence | None:
        with contextlib.suppress(SamebitsError):
            self._evidence = self._ask("evidence")
        return self._evidence

    def _ask(self, *request: object, setup: str | None = None) -> Any:
        with contextlib.ExitStack() as shown:
            try:
                self._connection.send_bytes(pickle.dumps(request))
                while self._connection.poll(limit := self._timeout() * (_SETUP_ALLOWANCE if setup else 1)):
                    kind, value = pickle.loads(self._connection.recv_bytes())
                    if kind == "result":
                        return value
                    if kind == "error":
                        raise value
                    shown.close()
                    if setup := value:
                        shown.enter_context(progress.task(f"{setup} for {self.backend.label}"))
                ending = f"it gave no answer in {round(limit, 1):g} seconds (raise --timeout if it is only slow)"
            except (EOFError, OSError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
                code = self._process.returncode or 0
                ending = f"its process ended with {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"
        self.close()
        raise CannotRun(f"{setup} failed: {ending}.") if setup else Crashed(ending)

    def close(self) -> None:
        self._connection.close()
        if self._reaper is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._reaper.cancel()
            self._reaper = None
            self._process.wait()
