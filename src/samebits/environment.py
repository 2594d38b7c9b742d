"""What, outside the model, decides the bits. Nothing here names the machine or its user."""

import contextlib
import importlib.metadata
import os
import platform

import torch

_PACKAGES = ("samebits", "numpy", "onnxruntime", "openvino", "scipy-openblas32", "timm", "transformers", "triton")
_VARIABLES = (
    *("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
    *("OPENBLAS_CORETYPE", "BLIS_ARCH_TYPE", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("CUBLAS_WORKSPACE_CONFIG", "TORCHINDUCTOR_FREEZING", "TORCHINDUCTOR_MAX_AUTOTUNE"),
)
FEATURES = "CPU features"


def environment() -> dict[str, str]:
    """A package that is not installed has no entry."""
    cpu = torch.cpu.get_capabilities()
    facts = {
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "CPU": str(cpu.get("cpu_name") or platform.processor()),
        FEATURES: " ".join(sorted(name for name, has in cpu.items() if has is True)),
        "oneDNN": "on" if torch.backends.mkldnn.enabled else "off",
        "deterministic algorithms": "on" if torch.are_deterministic_algorithms_enabled() else "off",
    }
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts | {name: os.environ.get(name, "unset") for name in _VARIABLES}
