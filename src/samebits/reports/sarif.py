"""SARIF 2.1.0, which code-scanning services show as alerts."""

import hashlib
import importlib.metadata
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from samebits.files import write_atomically
from samebits.reports.checks import RULES, Check, Checked, checks, model_of
from samebits.reports.failing import FailOn

_LEVELS = {"failed": "error", "unknown": "error", "noted": "note"}


def write_sarif(result: Checked, file: Path | str, fail_on: FailOn = None) -> None:
    """One result for each finding, and for each check that could not be made."""
    found, model = checks(result, fail_on), model_of(result)
    rules = [{"id": name, "shortDescription": {"text": text}} for name, text in RULES.items()]
    run = {
        "tool": {"driver": {"name": "samebits", "version": importlib.metadata.version("samebits"), "rules": rules}},
        "invocations": [{"executionSuccessful": all(each.outcome != "unknown" for each in found)}],
        "results": [_result(each, model) for each in found if each.outcome in _LEVELS],
    }
    write_atomically(Path(file), json.dumps({"version": "2.1.0", "runs": [run]}, indent=1).encode() + b"\n")


def _result(check: Check, model: str) -> dict[str, Any]:
    identity = hashlib.sha256(f"{model} {check.rule} {check.subject}".encode()).hexdigest()
    # In a SARIF message, square brackets make a link and braces a placeholder.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\[\]\\]", r"\\\g<0>", check.message))
    place = {"artifactLocation": {"uri": quote(_file_of(model))}, "region": {"startLine": 1}}
    return {
        "ruleId": check.rule,
        "level": _LEVELS[check.outcome],
        "message": {"text": text},
        "locations": [{"physicalLocation": place, "logicalLocations": [{"name": model}]}],
        "partialFingerprints": {"samebits/v1": identity},
    }


def _file_of(model: str) -> str:
    """Services drop a result without a file, so a model that has none is charged to the project's settings."""
    names = (model, model.rpartition(":")[0], model.rpartition("@")[0])
    return next((os.path.relpath(name) for name in names if os.path.isfile(name)), "pyproject.toml")  # noqa: PTH113
