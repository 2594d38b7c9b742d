"""What a run must have in common with an interrupted one, to take over its work."""

import hashlib
import sysconfig
from pathlib import Path

import samebits
from samebits.backends.backend import Backend
from samebits.backends.served import Served
from samebits.inputs.protection import imported_files
from samebits.models.copying import Function, weights_digest
from samebits.models.model import Model
from samebits.models.onnx_graph.module import OnnxModule
from samebits.models.onnx_graph.reading import messages, read_model
from samebits.models.state import fingerprints


def backend_identity(backend: Backend) -> object | None:
    """None for a callable, which may read anything."""
    if backend.runner is Served:
        return None
    options = sorted(backend.options.items())
    return backend.label, [(key, _file_identity(value) if isinstance(value, Path) else value) for key, value in options]


def model_identity(model: Model) -> object | None:
    """None for a plain function, which may read anything."""
    module = model.module
    if isinstance(module, OnnxModule) and module.file:
        return _file_identity(module.file), _own_code()
    if any(isinstance(part, Function) for part in module.modules()):
        return None
    # A class from a notebook has no file.
    codes = (getattr(type(part).forward, "__code__", None) for part in module.modules())
    forwards = [
        (code.co_code, code.co_names, [value for value in code.co_consts if not hasattr(value, "co_code")])
        for code in dict.fromkeys(codes)
        if code
    ]
    return model.name, weights_digest(module), fingerprints(module), forwards, _own_code()


def _own_code() -> list[str]:
    """Digests of the imported Python files that belong to no installed package."""
    installed = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(samebits.__file__).parent))
    own = {file for file in imported_files() if not str(file).startswith(installed)}
    return sorted(_digest(file) for file in own if file.is_file())


def _file_identity(file: Path) -> list[str]:
    """Digests of a file, and of those beside it that hold its weights."""
    sidecars = set()
    if file.suffix.lower() == ".xml":
        sidecars = {file.with_suffix(".bin").name}
    elif file.suffix.lower() == ".onnx":
        entries = (entry for tensor in messages(read_model(file), "TensorProto") for entry in tensor.external_data)
        sidecars = {entry.value for entry in entries if entry.key == "location"}
    return [_digest(path) for path in (file, *(file.parent / name for name in sorted(sidecars))) if path.is_file()]


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
