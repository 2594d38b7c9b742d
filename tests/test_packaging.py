"""Install as a user would, beside links to the core dependencies and nothing else, and run the demo elsewhere."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def required(name, extras, seen):
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        applies = not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in ("", *extras))
        if applies and (key := (requirement.name, *sorted(requirement.extras))) not in seen:
            seen.add(key)
            required(requirement.name, requirement.extras, seen)
    return {key[0] for key in seen}


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core")
    for package in map(importlib.metadata.distribution, required("samebits", (), set())):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(package.locate_file(top))
    return folder


def wheel(folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("samebits-*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


# The demo's last step compiles kernels in each new install, so the second one runs only its search.
DEMO_SEARCH = [
    "search",
    "samebits.demo:classifier",
    "site/samebits/demo/images.npz",
    "--on",
    "eager",
    "--on",
    "openblas",
]


@pytest.mark.parametrize(
    ("source", "words", "code"), [(wheel, ["demo"], 0), (git_url, [*DEMO_SEARCH, "--limit", "2"], 1)]
)
def test_the_demo_runs_from_an_install(source, words, code, core, tmp_path):
    subprocess.run(
        [*PIP, "install", *OFFLINE, "--no-compile", "--target", tmp_path / "site", source(tmp_path)], check=True
    )
    done = subprocess.run(
        [sys.executable, "-S", tmp_path / "site/bin/samebits", *words, "--html", "report.html"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{core}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Chimeras:" in done.stdout, (core / "onnx").exists()) == (code, True, False), done.stderr
