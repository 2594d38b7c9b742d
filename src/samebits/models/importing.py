"""Find the object behind `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from samebits.errors import UsageError, brief


def import_module(place: str) -> ModuleType:
    if place.endswith(".py") and not Path(place).is_file():
        raise UsageError(f"The file {place} does not exist: check the path.")
    try:
        if place.endswith(".py"):
            return _run_file(Path(place).resolve())
        _search_in(Path.cwd())
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {place} failed ({brief(error)}): make it import on its own first.") from None


def import_object(spec: str) -> Any:
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise UsageError(f"{spec!r} does not name an object: write file.py:name or package.module:name.")
    module = import_module(place)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{place} defines no {name!r}: name something at its top level.") from None


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _run_file(file: Path) -> ModuleType:
    # The name follows from the file and its content, so that every process gives its classes the same one.
    name = f"samebits_user_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        _search_in(file.parent)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
