"""These fail when PyTorch moves a private name."""

import re
from pathlib import Path

import torch

import samebits
from samebits import torch_private


def test_the_private_names_are_where_they_were():
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert all(callable(torch_private.graph_compiler(name, None, None)) for name in ("inductor", "cudagraphs"))
    assert torch_private.kernels_generated() >= 0
    assert torch_private.cudagraph_skips() >= 0
    assert not torch_private.is_compiler_error(ValueError())
    with torch._inductor.config.patch(pattern_matcher=False), torch_private.onnx_log_on_stderr():
        assert torch_private.inductor_settings(None)["pattern_matcher"] is False
    assert "pattern_matcher" not in torch_private.inductor_settings(None)
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda *_: 2)
    torch_private.drop_hooks(layer)
    torch_private.forget_compiled(layer)
    assert layer(1) == 1
    before = sum(torch_private.graph_breaks().values())
    torch.compile(lambda x: (torch._dynamo.graph_break(), x + 1), backend="eager")(torch.ones(1))
    assert sum(torch_private.graph_breaks().values()) > before


def test_no_other_module_imports_a_private_name():
    sources = Path(samebits.__file__).parent.rglob("*.py")
    users = [file.name for file in sources if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", file.read_text())]
    assert users == ["torch_private.py"]


def test_every_public_name_loads_and_no_module_hides_it():
    assert all(callable(getattr(samebits, name)) for name in samebits.__all__)
