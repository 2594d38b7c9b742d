"""Keep the helper modules of two model files apart when they have the same names, as two versions of a project do.

The first folder to use a name imports as Python does. A folder whose names are taken is imported as a package of its
own, and the imports in its files are rewritten to point there. That also holds for an import inside a function,
whenever it runs and whichever compiler traces it. The package's name spells out its folders, so that another process
can unpickle its classes.
"""

import ast
import importlib.util
import os
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_PREFIX = "samebits_helpers_"


def package_for(folders: Sequence[str]) -> str:
    return _PREFIX + os.fsencode("\0".join(folders)).hex()


def _folders_of(package: str) -> list[str]:
    return os.fsdecode(bytes.fromhex(package.removeprefix(_PREFIX))).split("\0")


def _place(spec: ModuleSpec | None) -> Path | None:
    """A module's file, or the first folder of a package that has no `__init__.py`."""
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return Path(place).resolve() if place else None


def _usual_place(name: str) -> Path | None:
    """Where a plain `import name` leads."""
    if name in sys.modules:
        return _place(getattr(sys.modules[name], "__spec__", None))
    return _place(importlib.util.find_spec(name))


def is_installed(name: str) -> bool:
    place = _usual_place(name)
    return place is not None and any(
        place.is_relative_to(Path(folder).resolve()) for folder in (*site.getsitepackages(), site.getusersitepackages())
    )


def _own_place(name: str, folders: Sequence[str]) -> Path | None:
    """The helper of this name in the folders, if running a script from there would import it."""
    if name in sys.stdlib_module_names or name in ("__main__", "__init__", "__pycache__") or not name.isidentifier():
        return None
    place = _place(PathFinder.find_spec(name, list(folders)))
    if place is None:
        return None
    if place.is_dir():
        return place if not is_installed(name) and any(place.rglob("*.py")) else None
    # The files of a package are imported through it, so they hide no library.
    in_package = all(Path(folder, "__init__.py").is_file() for folder in folders)
    return None if in_package and is_installed(name) else place


def is_taken(name: str, folders: Sequence[str]) -> bool:
    """Whether the folders have a helper of this name, and a plain import would give another module."""
    if not name.isidentifier() or (usual := _usual_place(name)) is None:
        return False
    return usual != _place(PathFinder.find_spec(name, list(folders))) and _own_place(name, folders) is not None


def has_taken_names(folder: str) -> bool:
    entries = Path(folder).iterdir() if Path(folder).is_dir() else ()
    return any(is_taken(entry.name.removesuffix(".py"), [folder]) for entry in entries)


def qualified(name: str, package: str, importer: str = "") -> str:
    """The name under which the file `importer`, in that package's folders, finds the module `name`."""
    top = name.partition(".")[0]
    place = _own_place(top, _folders_of(package))
    # A file such as timm.py that imports timm means the library.
    if place is None or (place.stem == top and place == Path(importer).resolve()):
        return name
    # A helper that the user's program has imported itself stays one module, with one set of classes.
    return name if top in sys.modules and _usual_place(top) == place else f"{package}.{name}"


class _Redirect(ast.NodeTransformer):
    def __init__(self, package: str, file: str) -> None:
        self._context = package, file

    def visit_Import(self, node: ast.Import) -> list[ast.AST]:
        aliases = []
        for alias in node.names:
            name, top = qualified(alias.name, *self._context), alias.name.partition(".")[0]
            aliases.append(alias if name == alias.name else ast.alias(name, alias.asname or top))
            if name != alias.name and not alias.asname:
                # `import a.b` runs `a.b`, and binds `a`.
                aliases.append(ast.alias(qualified(top, *self._context), top))
        return [ast.copy_location(ast.Import([alias]), node) for alias in aliases]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and not node.level:
            node.module = qualified(node.module, *self._context)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) in ("importlib.import_module", "import_module", "__import__") and node.args:
            redirect = ast.parse(f"__import__({__name__!r}, fromlist=['']).redirected", mode="eval").body
            for part in ast.walk(redirect):
                ast.copy_location(part, node)
            node.args = [node.func, *map(ast.Constant, self._context), *node.args]
            node.func = redirect
        return node


def redirected(importer: object, package: str, file: str, name: str, *args: object, **options: object) -> object:
    """Stands in for a call of `importlib.import_module` or `__import__` in a rewritten file."""
    assert callable(importer)
    if importer not in (importlib.import_module, __import__):
        return importer(name, *args, **options)
    found = importer(qualified(name, package, file), *args, **options)
    return getattr(found, name.partition(".")[0]) if found is sys.modules.get(package) else found


class RedirectingLoader(SourceFileLoader):
    """Runs a file whose imports of its own helpers lead into `package`. It reads and writes no cached bytecode."""

    def __init__(self, name: str, file: str, package: str) -> None:
        super().__init__(name, file)
        self._package = package

    def get_code(self, fullname: str) -> CodeType:
        tree = _Redirect(self._package, self.path).visit(ast.parse(self.get_data(self.path), self.path))
        code: CodeType = compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)
        return code


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        package = name.partition(".")[0]
        if name == package:
            root = ModuleSpec(name, None, is_package=True)
            root.submodule_search_locations = _folders_of(package)
            return root
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = RedirectingLoader(name, spec.loader.path, package)
        return spec


sys.meta_path.insert(0, _Finder())
