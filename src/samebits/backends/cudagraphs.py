"""`torch.compile(backend="cudagraphs")`: eager's kernels, replayed from a captured CUDA graph."""

from dataclasses import replace
from typing import ClassVar

from samebits.backends.compiled import Inductor
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence


class CudaGraphs(Inductor):
    summary = "torch.compile replaying CUDA graphs (needs device=cuda)"
    compiler = "cudagraphs"
    accepts: ClassVar[dict[str, Parser]] = {
        key: each for key, each in Inductor.accepts.items() if key not in ("mode", "config")
    }

    @classmethod
    def typical_options(cls) -> Options:
        return {"device": cls.accepts["device"]("cuda")}

    def evidence(self) -> Evidence:
        compiled = super().evidence()
        if self.device.type == "cuda":
            return compiled
        return replace(compiled, fallback="CUDA graphs do nothing on a CPU: add device=cuda on a machine with a GPU.")
