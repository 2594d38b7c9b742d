"""Write a result to a file."""

import json
from pathlib import Path
from typing import Any, Protocol

from samebits.inputs.protection import write_report
from samebits.reports.reported import Reported
from samebits.workflows.sweeping import Sweep


class Result(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def write_json(result: Result, file: Path | str, sweep: Sweep | None = None) -> None:
    """`result.to_dict()`, which report.schema.json beside this module describes."""
    content = result.to_dict() | ({"sweep": sweep.to_dict()} if sweep else {})
    write_report(file, json.dumps(content, allow_nan=False).encode() + b"\n")


def write_html(result: Reported, file: Path | str, sweep: Sweep | None = None) -> None:
    from samebits.reports.html import render  # Matplotlib takes half a second to import.

    write_report(file, render(result, sweep).encode(errors="backslashreplace"))
