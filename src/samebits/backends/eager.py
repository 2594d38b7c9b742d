"""Plain PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import nn

from samebits import ambient
from samebits.backends import options as parse
from samebits.backends.options import Options, Parser
from samebits.backends.runner import Evidence, Runner
from samebits.inputs.call import Call
from samebits.models.model import main_device

_CUDNN: Any = torch.backends.cudnn


class Eager(Runner):
    summary = "PyTorch, operator by operator"
    leaves_weights = True
    is_eager: ClassVar[bool] = True
    """Whether calling `module` under `running()` is this backend, so that it has gradients of its own."""
    accepts: ClassVar[dict[str, Parser]] = parse.COMMON | {
        "grad": parse.switch,
        "fastpath": parse.switch,
        "tf32": parse.switch,
        "isa": parse.choice(*parse.ISAS),
    }

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        super().__init__(module, options, dtype)
        self.device = main_device(module) if "device" not in options else options["device"]
        self.calls = 0

    @classmethod
    def missing(cls, options: Options) -> str | None:
        device = options.get("device", torch.device("cpu"))
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            return f"PyTorch sees no {device} device here: run on a machine with that GPU"
        if "tf32" in options and device.type != "cuda":
            return "TF32 exists only on a GPU: add device=cuda"
        flag = {"avx2": "avx2", "avx512": "avx512_f"}.get(options.get("isa", ""))
        if flag and not torch.cpu.get_capabilities().get(flag):
            return f"this CPU has no {options['isa']}: run on one that has it"
        return None

    @contextmanager
    def settings(self) -> Iterator[None]:
        """PyTorch's global settings as this backend's options ask for them."""
        threads = ambient.setting(torch.get_num_threads, torch.set_num_threads, self.options.get("threads"))
        with (
            threads,
            ambient.fastpath(self.options.get("fastpath")),
            torch.set_grad_enabled(self.options.get("grad", False)),
        ):
            if "tf32" not in self.options:
                yield
                return
            precision = "tf32" if self.options["tf32"] else "ieee"
            with (
                ambient.attribute(torch.backends.cuda.matmul, "fp32_precision", precision),
                ambient.attribute(_CUDNN.conv, "fp32_precision", precision),
                ambient.attribute(_CUDNN.rnn, "fp32_precision", precision),
            ):
                yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """Everything under which this backend computes, forwards or backwards."""
        with self.settings(), ambient.uncompiled():
            yield

    def forward(self, call: Call) -> Any:
        self.calls += 1
        with self.running():
            return self.module(*call.args, **call.kwargs)

    def evidence(self) -> Evidence:
        with self.settings():
            details = {"device": str(self.device), "grad": "on" if torch.is_grad_enabled() else "off"}
            fallback = None
            if self.device.type == "cuda":
                details["GPU"] = torch.cuda.get_device_name(self.device)
            else:
                details["instructions"] = used = torch.backends.cpu.get_cpu_capability().lower()
                if self.options.get("isa", used) != used:
                    fallback = f"PyTorch used {used} instructions: drop isa=, or use a build that has them."
            return Evidence(
                f"torch {torch.__version__}",
                self.precision,
                torch.get_num_threads(),
                f"{self.calls} calls",
                details,
                fallback,
                self._lowered(),
            )

    def _lowered(self) -> str | None:
        if self.dtype != torch.float32 or self.device.type != "cuda" or self.options.get("tf32"):
            return None
        kinds = {
            nn.Linear: torch.backends.cuda.matmul,
            nn.Conv1d | nn.Conv2d | nn.Conv3d: _CUDNN.conv,
            nn.RNNBase: _CUDNN.rnn,
        }
        allowed = [kind for kind, flags in kinds.items() if flags.fp32_precision == "tf32"]
        has_tf32 = torch.cuda.get_device_capability(self.device) >= (8, 0)
        if has_tf32 and any(isinstance(part, kind) for part in self.module.modules() for kind in allowed):
            return "TF32 in place of float32: raise it with tf32=off, or declare it with tf32=on."
        return None
