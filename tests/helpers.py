import copy

import pytest
import torch

import samebits as sb

MISSING = {each.name: each.missing for each in sb.list_backends()}
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch cannot make TorchScript")


def needs(name, spec=None):
    """A backend as a test parameter, skipped with the reason where it cannot run."""
    return pytest.param(spec or name, marks=pytest.mark.skipif(bool(MISSING[name]), reason=f"{name}: {MISSING[name]}"))


def against(model, inputs, served, **options):
    """Compare eager with a function that stands for a served model."""
    declared = {"dtype": options.pop("dtype")} if "dtype" in options else {}
    return sb.compare(model, inputs, ["eager", sb.Backend.from_callable(served, "served", **declared)], **options)


def faults(result):
    return [(fault.side, fault.kind) for fault in result.faults]


def rounded(module, format="int8"):
    """A function, which samebits cannot open, with the module's matrices rounded to the format."""
    twin = copy.deepcopy(module)
    for weight in (weight.data for weight in twin.parameters() if weight.ndim > 1):
        step = weight.abs().amax(-1, keepdim=True).clamp(min=1e-9) / {"int8": 127, "int4": 7, "fp8": 448}[format]
        levels = (weight / step).to(torch.float8_e4m3fn).float() if format == "fp8" else (weight / step).round()
        weight.copy_(levels * step)
    return lambda *args, **kwargs: twin(*args, **kwargs)
