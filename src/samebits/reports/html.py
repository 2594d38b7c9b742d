"""One self-contained page."""

from typing import Any

import jinja2

from samebits.chimeras.results import Search
from samebits.comparison.results import Comparison
from samebits.detection.results import Scan
from samebits.diagnosis.results import Location
from samebits.inputs.pictures import is_picture
from samebits.reports import plots, tables
from samebits.reports.reported import Reported
from samebits.workflows.audit_results import Audit
from samebits.workflows.hardening.results import Hardening
from samebits.workflows.sweeping import Sweep

MOST_SHOWN = 32


def render(result: Reported, sweep: Sweep | None) -> str:
    def part(name: str, kind: type) -> Any:
        return result if isinstance(result, kind) else getattr(result, name, None)

    comparison, location = part("comparison", Comparison), part("location", Location)
    searches = result.searches if isinstance(result, Audit) else [result] if isinstance(result, Search) else []
    loader = jinja2.PackageLoader("samebits.reports", ".")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html.j2")
    return template.render(
        model=result.comparison.model if isinstance(result, Audit | Location) else result.model,
        scan=part("scan", Scan),
        hardening=part("hardening", Hardening),
        comparison=comparison,
        location=location,
        searches=searches,
        skipped=result.skipped if isinstance(result, Audit | Location) else [],
        next_step=result.next_step,
        sweep=sweep,
        most_shown=MOST_SHOWN,
        is_picture=is_picture,
        plots=plots,
        tables=tables,
    )
