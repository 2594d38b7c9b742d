import pickle
import subprocess
import sys

import pytest
import torch

import samebits as sb
from samebits.models.importing import import_object

ADD_FOLDER = "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent / {!r}))\n"
LAYOUTS = {
    "top level": ("layers.py", "from layers import act as f"),
    "inside a function": ("layers.py", "def f(x):\n    import layers\n    return layers.act(x)"),
    "through another helper": ("layers.py", "from between import f"),
    "package": ("parts/layers.py", "import parts.layers\nf = parts.layers.act"),
    "folder without __init__": ("loose/layers.py", "from loose import layers\nf = layers.act"),
    "by a computed name": ("layers.py", "import importlib\nf = importlib.import_module('lay' + 'ers').act"),
    "__import__": ("parts/layers.py", "f = __import__('parts.layers').layers.act"),
    "own sys.path entry": ("loose/layers.py", ADD_FOLDER.format("loose") + "from layers import act as f"),
    "own folder first": ("layers.py", ADD_FOLDER.format("") + "def f(x):\n    import layers\n    return layers.act(x)"),
    "named like a library": ("jinja2.py", "from jinja2 import act as f"),
}


@pytest.fixture
def versions(tmp_path, monkeypatch):
    """Writes two versions of a project, whose helper multiplies by 1 and by 2."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(helper, source):
        for factor in (1, 2):
            folder = tmp_path / f"v{factor}"
            for name in ("parts", "loose"):
                (folder / name).mkdir(parents=True)
            (folder / "parts/__init__.py").touch()
            (folder / "between.py").write_text("def f(x):\n    from layers import act\n    return act(x)")
            (folder / helper).write_text(f"def act(x): return x * {factor}")
            (folder / "net.py").write_text(source)
        return [f"{tmp_path}/v{factor}/net.py:f" for factor in (1, 2)]

    yield write
    for name in ("layers", "between", "parts", "parts.layers", "loose", "loose.layers"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_versions_keep_their_own_helpers(versions, layout):
    first, second = map(import_object, versions(*LAYOUTS[layout]))
    assert [second(1), first(1), second(1)] == [2, 1, 2]


def test_a_helper_hides_no_library_from_other_code(versions):
    import_object(versions(*LAYOUTS["named like a library"])[0])
    assert hasattr(__import__("jinja2"), "Template")


def test_a_module_of_the_current_folder_is_not_mistaken_for_a_helper(versions, tmp_path, monkeypatch):
    first = import_object(versions(*LAYOUTS["top level"])[0])
    monkeypatch.chdir(tmp_path / "v2")
    assert (first(1), import_object("net:f")(1)) == (1, 2)


def test_the_compiler_follows_an_import_inside_a_function(versions):
    first, second = map(import_object, versions(*LAYOUTS["inside a function"]))
    assert first(1) == 1
    assert torch.compile(second, backend="eager", fullgraph=True)(torch.ones(1)) == 2


def test_another_process_unpickles_the_right_helper(versions):
    _, second = map(import_object, versions(*LAYOUTS["top level"]))
    code = "import pickle, sys, samebits.models.importing; sys.exit(pickle.load(sys.stdin.buffer)(21))"
    assert subprocess.run([sys.executable, "-c", code], input=pickle.dumps(second)).returncode == 42


def test_a_child_process_tells_the_versions_apart(versions):
    first, second = versions(*LAYOUTS["through another helper"])
    assert sb.compare(first, torch.randn(8, 4), ["eager", f"python:call={second}"], isolate=True).verdict == "fault"
