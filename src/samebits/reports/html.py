"""One self-contained page."""

import jinja2

from samebits.chimeras.results import Search
from samebits.diagnosis.results import Location
from samebits.inputs.pictures import is_picture
from samebits.reports import plots, tables
from samebits.reports.writing import Reported
from samebits.workflows.auditing import Audit
from samebits.workflows.sweeping import Sweep

MOST_SHOWN = 32


def render(result: Reported, sweep: Sweep | None) -> str:
    comparison = (
        result.comparison if isinstance(result, Audit | Location) else None if isinstance(result, Search) else result
    )
    location = result.location if isinstance(result, Audit) else result if isinstance(result, Location) else None
    searches = result.searches if isinstance(result, Audit) else [result] if isinstance(result, Search) else []
    loader = jinja2.PackageLoader("samebits.reports", ".")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html.j2")
    return template.render(
        model=(comparison or searches[0]).model,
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
