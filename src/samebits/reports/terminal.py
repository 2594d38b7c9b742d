"""Results on standard output. Everything is printed as text, never as markup or control codes."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from samebits.backends.backend import Availability
from samebits.chimeras.results import Search
from samebits.comparison.results import Comparison
from samebits.detection.results import Scan
from samebits.diagnosis.results import Location
from samebits.errors import printable
from samebits.reports import tables
from samebits.studies.chimera_study import Study
from samebits.workflows.audit_results import Audit
from samebits.workflows.hardening.results import Hardening
from samebits.workflows.recording import Record
from samebits.workflows.sweeping import Sweep

_STYLES = {
    "fault": "bold red",
    "inconclusive": "bold yellow",
    "quantisation": "bold green",
    "rounding": "bold green",
    "identical": "bold green",
}
_CHIMERAS_SHOWN = 5
_DIVERGENCES_SHOWN = 10
_LAYERS_SHOWN = 5


class Terminal:
    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, width=None if sys.stdout.isatty() else 160)

    def line(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def lines(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.line(text)

    def table(self, table: tables.Table) -> None:
        if not table.rows:
            return
        shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
        for name in table.header:
            shown.add_column(Text(printable(name)), overflow="fold")
        for row in table.rows:
            shown.add_row(*(Text(printable(cell)) for cell in row))
        self._console.print(shown)

    def comparison(self, result: Comparison) -> None:
        for pair in result.pairs:
            verdict, *rest = str(pair).split("\n")
            self.line(verdict, _STYLES[tables.tone(pair)])
            self.lines(rest)
        self.table(tables.sides(result, details=False))
        self.table(tables.pairs(result))
        for pair in result.pairs:
            self.table(tables.divergences(pair, _DIVERGENCES_SHOWN))
        self.table(tables.probes(result, _CHIMERAS_SHOWN))
        self.lines(result.notes)

    def sweep(self, result: Sweep) -> None:
        self.line("Serving conditions, by their effect:", "bold")
        self.table(tables.sweep(result))
        for condition in result.conditions:
            if condition.pair.verdict in ("fault", "inconclusive"):
                self.line(condition.pair.summary)
        self.skipped(result.skipped)
        self.line(result.advice)

    def search(self, result: Search) -> None:
        self.line(result.summary, _STYLES.get(result.verdict or "", "bold"))
        self.table(tables.chimeras(result, _CHIMERAS_SHOWN))
        self.lines(result.notes)

    def location(self, result: Location) -> None:
        summary, *rest = result.explanation
        self.line(summary, "bold")
        self.lines(rest)
        self.table(tables.layers(result, _LAYERS_SHOWN))
        self.table(tables.shares(result))
        self.table(tables.damage(result, _LAYERS_SHOWN))
        self.table(tables.losses(result))

    def scan(self, result: Scan, brief: bool = False) -> None:
        self.line(result.summary, _STYLES["fault" if result.suspicious else result.verdict or "rounding"])
        if not brief:
            self.table(tables.signals(result))
        self.lines(result.remarks)

    def hardening(self, result: Hardening) -> None:
        self.table(tables.defences(result))
        self.lines(result.remarks)
        self.line(result.summary, "bold")
        if result.recommended:
            self.line(f"    {result.recommended.lines}")
            self.line("There, sb is samebits, model is your module or MODEL, and inputs is a tensor or INPUTS.")

    def rest_of_audit(self, result: Audit) -> None:
        """What follows the comparison, which is printed as soon as it is known."""
        self.line("")
        if result.location:
            self.location(result.location)
        for search in result.searches:
            self.search(search)
        if result.scan:
            self.scan(result.scan, brief=True)
        if result.hardening:
            self.hardening(result.hardening)
        self.skipped(result.skipped)

    def skipped(self, reasons: Sequence[str]) -> None:
        self.lines(f"Skipped: {reason}" for reason in reasons)

    def study(self, result: Study) -> None:
        for title, table in tables.study(result).items():
            self.line(title, "bold")
            self.table(table)
        if result.pieces_left:
            self.line(
                f"{result.pieces_left:,} pieces are not finished: run the command again, without --only or --show."
            )

    def record(self, result: Record) -> None:
        self.line(result.summary, _STYLES[result.verdict])
        self.lines(map(str, result.causes))
        self.lines(result.notes)

    def backends(self, backends: Sequence[Availability]) -> None:
        rows = [
            [each.name, f"no: {each.missing}" if each.missing else "yes", each.summary, " ".join(each.options)]
            for each in backends
        ]
        self.table(tables.Table(["backend", "runs here", "what it is", "options"], rows))
