"""SARIF 2.1.0, which code-scanning services show as alerts."""

import hashlib
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from samebits.inputs.protection import files_read, write_report
from samebits.reports.checks import RULES, Check, Checked, checks, model_of
from samebits.reports.failing import FailOn
from samebits.settings import repository_root, settings_file

SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_EXPLANATIONS = {
    "fault": (
        "The model also ran in float64, and with simulated rounding. The backend lies outside that range, "
        "or it raised, hung or gave another shape, so it does not compute what the model defines.",
        "Run samebits locate with the same model, inputs and backends to find the layer, operator or compiler pass.",
    ),
    "flips": (
        "For more samples than --max-flip-rate allows, the class, token or other answer depends on the backend.",
        "Remove any fault first. Otherwise run samebits harden to measure the fixes, or set --max-flip-rate.",
    ),
    "loss": (
        "The whole 95% interval of the loss lies above --max-kl or --max-accuracy-drop.",
        "For a quantised model, run samebits locate for the layers to keep in float. Otherwise raise the precision.",
    ),
    "nan": (
        "Inputs that hold only finite numbers give NaN on all backends, so those outputs cannot be compared.",
        "Run the model on the samples that the report lists, and check its weights and its preprocessing.",
    ),
    "chimeras": (
        "An input close to a given one lies so near the decision boundary that rounding decides its answer. "
        "Nearly every model has such inputs.",
        "Give the saved chimeras to samebits compare to see them split, and run samebits harden to measure defences.",
    ),
    "suspicious": (
        "The scan found signs that the weights turn rounding differences into changed answers, as a backdoor would.",
        "Read the signals of samebits scan, and give it --base to list the weights that differ from a trusted model.",
    ),
    "inconclusive": (
        "A backend did not run the model as asked, or its outputs could not be judged. This is not a pass.",
        "Remove the cause that the message names, and run the check again.",
    ),
}
"""For each rule, the full description and the help that GitHub requires."""
_LEVELS = {"failed": "error", "unknown": "error", "noted": "note"}


def write_sarif(result: Checked, file: Path | str, fail_on: FailOn = None) -> None:
    """One result for each finding, and for each check that could not be made."""
    found, model = checks(result, fail_on), model_of(result)
    rules = [_rule(name, summary) for name, summary in RULES.items()]
    run = {
        "tool": {"driver": {"name": "samebits", "version": importlib.metadata.version("samebits"), "rules": rules}},
        "invocations": [{"executionSuccessful": all(each.outcome != "unknown" for each in found)}],
        "results": [_result(each, model) for each in found if each.outcome in _LEVELS],
    }
    log = {"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}
    write_report(file, json.dumps(log, indent=1).encode() + b"\n")


def _rule(name: str, summary: str) -> dict[str, Any]:
    description, advice = _EXPLANATIONS[name]
    return {
        "id": name,
        "name": name,
        "shortDescription": {"text": summary},
        "fullDescription": {"text": description},
        "help": {"text": advice},
    }


def _result(check: Check, model: str) -> dict[str, Any]:
    identity = hashlib.sha256(f"{model} {check.rule} {check.subject}".encode()).hexdigest()
    # In a SARIF message, square brackets make a link and braces a placeholder.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\[\]\\]", r"\\\g<0>", check.message))
    region = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 1}
    place = {"artifactLocation": {"uri": quote(_file_of(model))}, "region": region}
    return {
        "ruleId": check.rule,
        "level": _LEVELS[check.outcome],
        "message": {"text": text},
        "locations": [{"physicalLocation": place, "logicalLocations": [{"name": model}]}],
        # GitHub tells alerts apart by the line hash alone, and all of a model's findings are on one line.
        "partialFingerprints": {"primaryLocationLineHash": f"{identity[:16]}:1", "samebits/v1": identity},
    }


def _file_of(model: str) -> str:
    """From the repository's root. Services drop a result without a file, so the settings stand in for a missing one."""
    root = repository_root(Path.cwd()) or Path.cwd()
    named = [path / name for path in files_read([model]) for name in ("", "adapter_config.json", "config.json")]
    files = (file.resolve() for file in (*named, settings_file(Path.cwd())) if file and file.is_file())
    return next((file.relative_to(root).as_posix() for file in files if file.is_relative_to(root)), "pyproject.toml")
