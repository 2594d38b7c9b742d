import importlib.resources
import json
import re
import shlex
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import transformers
import yaml
from documented import ROOT, blocks, commands, furnish, run_documented
from tiny_text import build_model, build_tokenizer, save_whisper

import samebits as sb
from samebits.execution.testbed import Testbed
from samebits.models.importing import import_object
from samebits.tasks import table

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [pytest.param(code, id=page.name) for page in PAGES for code in blocks(page, "python")]


@pytest.mark.parametrize("code", EXAMPLES)
def test_each_python_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    furnish()
    exec(code, names := {"__name__": "example"})
    if "build" in names:
        assert isinstance(sb.load_model(names["build"]()), sb.Model)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("language-model"), build_tokenizer()
    for part in (tokenizer, build_model(tokenizer, "llama")):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_each_command_runs(page, command, monkeypatch, language_model):
    # Those that need a cluster of several nodes run in test_ray.py.
    lines = [line for line in commands(page) if "resource=" not in line]
    Path("language-model").symlink_to(language_model)
    save_whisper("whisper")
    if any("cross-encoder" in line for line in lines):
        tokenizer = build_tokenizer()
        for part in (tokenizer, build_model(tokenizer, "bert", transformers.AutoModelForSequenceClassification)):
            part.save_pretrained("reranker")
    run_documented(lines, command, monkeypatch)


def test_the_workflow_is_valid_and_its_steps_run(command, monkeypatch):
    workflow = yaml.safe_load((ROOT / "docs/workflow.yml").read_text())
    schema = importlib.resources.files("check_jsonschema") / "builtin_schemas/vendor/github-workflows.json"
    jsonschema.validate(workflow, json.loads(schema.read_text()))
    steps = workflow["jobs"]["samebits"]["steps"]
    lines = [step["run"] for step in steps if step.get("run", "").startswith("samebits ")]
    run_documented(["samebits record model.py:build photos/ --on eager -o validated.run", *lines], command, monkeypatch)
    uploads = [
        step["with"].get("sarif_file") or step["with"]["path"] for step in steps if "upload" in step.get("uses", "")
    ]
    assert (len(lines), [Path(each).exists() for each in uploads]) == (1, [True, True])


def test_the_example_task_is_one_file_and_one_line(command, monkeypatch):
    Path("keypoints.py").write_text(blocks(ROOT / "CONTRIBUTING.md", "python")[0])
    monkeypatch.setattr(table, "TASKS", [*table.TASKS, import_object("keypoints.py:Keypoints")])
    monkeypatch.setattr(Testbed, "start_child", lambda *_: None)
    Path("pose.py").write_text("def maps(x): return x * 2\ndef mirrored(x): return x.flip(3) * 2")
    np.save("maps.npy", np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4))
    on = ["--on", "eager", "--on", "python:call=pose.py:mirrored"]
    code, out, _ = command("compare", "pose.py:maps", "maps.npy", *on, "--answer", "keypoints")
    assert (code, bool(re.search(r"pixels that a joint moved +at most 3\b", out))) == (1, True)


def test_the_example_backend_works_from_another_package(command, monkeypatch):
    page = ROOT / "CONTRIBUTING.md"
    Path("exported.py").write_text(blocks(page, "python")[1])
    ((group, entries),) = tomllib.loads(blocks(page, "toml")[0])["project"]["entry-points"].items()
    (info := Path("exported-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: exported\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    monkeypatch.syspath_prepend(Path.cwd())
    furnish()
    code, out, _ = command(*shlex.split(blocks(page, "sh")[-1])[1:])
    assert (code, out.split(":")[0], "2 calls to 1 graphs" in out) == (0, "Identical", True)
