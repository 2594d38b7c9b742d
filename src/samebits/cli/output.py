"""Where a command's result goes, and its exit code."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import typer

from samebits.chimeras.results import Chimera
from samebits.chimeras.saving import save_chimeras
from samebits.comparison.results import Comparison
from samebits.diagnosis.results import Location
from samebits.errors import UsageError
from samebits.files import check_destinations, write_atomically
from samebits.reports.checks import NO_PROBES, Checked
from samebits.reports.junit import write_junit
from samebits.reports.sarif import write_sarif
from samebits.reports.terminal import Terminal
from samebits.reports.writing import Reported, write_html, write_json
from samebits.workflows.auditing import Audit
from samebits.workflows.sweeping import Sweep

FINDINGS = ("fault", "flips", "nan", "suspicious", "chimeras")


class Output(Terminal):
    def __init__(
        self,
        json: Path | None,
        html: Path | None,
        folder: Path | None = None,
        reads: Iterable[Path] = (),
        script: Path | None = None,
        junit: Path | None = None,
        sarif: Path | None = None,
    ) -> None:
        """Checks every destination now, so that no work is lost to a bad path."""
        super().__init__()
        self._json, self._html, self._folder, self._script = json, html, folder, script
        self._for_ci = [(junit, write_junit), (sarif, write_sarif)]
        check_destinations([json, html, script, junit, sarif, folder and folder / "chimera.png"], reads)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Keep what models and libraries print out of the results."""
        with contextlib.redirect_stdout(sys.stderr):
            yield

    def save(self, chimeras: list[Chimera]) -> None:
        if chimeras and self._folder:
            save_chimeras(chimeras, self._folder)
            self.line(
                f"Saved {len(chimeras):,} in {self._folder}: give it to samebits compare to see them split again."
            )

    def save_script(self, result: Location) -> None:
        if result.script and self._script:
            write_atomically(self._script, result.script.encode())
            self.line(f"Script: {self._script}")
        elif result.script:
            self.line("A stand-alone script shows the fault: --script FILE writes it, and the reports hold it.")
        elif self._script:
            self.line(f"There is no script, so {self._script} was not written.")

    def finish(self, result: Reported, fail_on: Collection[str] = FINDINGS, sweep: Sweep | None = None) -> None:
        """A sweep tries conditions that the user does not serve, so it never changes the exit code."""
        if sweep:
            self.sweep(sweep)
        if self._json:
            write_json(result, self._json, sweep)
        if self._html:
            write_html(result, self._html, sweep)
            self.line(f"Report: {self._html}")
        for file, write in self._for_ci:
            if file and isinstance(result, Checked):
                write(result, file, fail_on)
        if _unprobed(result, fail_on):
            self.line(f"Skipped: {NO_PROBES}")
        self.next_step(result)
        raise typer.Exit(exit_code(result, fail_on))


def parse_findings(text: str) -> set[str]:
    names = {name.strip().lower() for name in text.split(",")} - {"", "none"}
    if unknown := names - set(FINDINGS):
        raise UsageError(f"There is no finding {min(unknown)!r}: choose from {', '.join(FINDINGS)}, or none.")
    return names


def _unprobed(result: Reported, fail_on: Collection[str]) -> bool:
    return isinstance(result, Comparison) and "chimeras" in fail_on and not result.probes


def exit_code(result: Reported, fail_on: Collection[str]) -> int:
    """A fault stands whatever else is unknown. Other findings do not, since a random model changes answers too."""
    found = result.findings & set(fail_on)
    comparison = result.comparison if isinstance(result, Audit | Location) else result
    parts = comparison.pairs if isinstance(comparison, Comparison) else [comparison]
    if "fault" not in found and any(part.verdict == "inconclusive" for part in parts):
        return 2
    unsearched = isinstance(result, Audit) and "chimeras" in fail_on and len(result.searches) < len(parts)
    unanswered = isinstance(result, Location) and result.unanswered
    return 1 if found else 2 if unsearched or unanswered or _unprobed(result, fail_on) else 0
