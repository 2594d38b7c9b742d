"""Find the object behind `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import operator
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

from samebits.errors import UsageError, brief
from samebits.models import helper_modules


def import_module(place: str) -> ModuleType:
    if place.endswith(".py") and not Path(place).is_file():
        raise UsageError(f"The file {place} does not exist: check the path.")
    try:
        if place.endswith(".py"):
            return _run_file(Path(place).resolve())
        return _import_named(place)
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


def _import_named(name: str) -> ModuleType:
    top, here = name.partition(".")[0], [str(Path.cwd())]
    _search_in(Path.cwd())
    if helper_modules.is_taken(top, here) and not helper_modules.is_installed(top):
        name = helper_modules.qualified(name, helper_modules.package_for(here))
    return importlib.import_module(name)


def _run_file(file: Path) -> ModuleType:
    # The name follows from the file and its content, so that every process gives its classes the same one.
    name = f"samebits_user_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    _search_in(file.parent)
    own, path, known = [str(file.parent)], list(sys.path), set(sys.modules)
    apart = own if helper_modules.has_taken_names(own[0]) else []
    try:
        _execute(name, file, apart)
    except Exception:
        if not (added := _withdraw_clashing_folders(path, known, apart)):
            raise
    else:
        added = _withdraw_clashing_folders(path, known, apart)
    if added:
        # The file put folders on sys.path itself, and may have got another model's modules in place of theirs.
        try:
            _execute(name, file, [*added, *own])
        finally:
            sys.path[:] = path
    return sys.modules[name]


def _execute(name: str, file: Path, apart: list[str]) -> None:
    """Run the file as a module, with a private copy of the helper modules in the folders `apart`."""
    loader = helper_modules.RedirectingLoader(name, str(file), helper_modules.package_for(apart)) if apart else None
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _withdraw_clashing_folders(path: list[str], known: set[str], apart: list[str]) -> list[str]:
    """The folders added since sys.path was `path`, if their modules' names are taken. They are then removed again."""
    extended = list(sys.path)
    added = [str(Path(entry).resolve()) for entry in Counter(extended) - Counter(path)]
    fresh = {
        name: module
        for name, module in list(sys.modules.items())
        if name not in known and any(_is_helper(name, module, folder) for folder in added)
    }
    sys.path[:] = path
    for name in fresh:
        del sys.modules[name]
    others = [folder for folder in added if folder not in apart]
    if any(map(helper_modules.has_taken_names, others)):
        return added
    # A folder that is kept apart must not come before the one whose names it shares.
    sys.path[:] = [*path, *others] if apart else extended
    sys.modules.update(fresh)
    return []


def _is_helper(name: str, module: ModuleType, folder: str) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    top = Path(folder, name.partition(".")[0])
    return bool(file) and (Path(file).resolve().is_relative_to(top) or Path(file).resolve() == top.with_suffix(".py"))
