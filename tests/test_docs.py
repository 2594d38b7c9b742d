import importlib.resources
import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from documented import commands, furnish, run_documented
from tiny_text import build_model, build_tokenizer

import samebits as sb

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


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


@pytest.mark.parametrize("page", [page.name for page in PAGES if commands(page.name)])
def test_each_command_runs(page, command, monkeypatch, language_model):
    # Those that need a cluster of several nodes run in test_ray.py.
    lines = [line for line in commands(page) if "resource=" not in line]
    Path("language-model").symlink_to(language_model)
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
