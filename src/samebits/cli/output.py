"""Where a command's result goes."""

from typing import NoReturn

import typer

from samebits.chimeras.results import Chimera
from samebits.chimeras.saving import save_chimeras
from samebits.cli.destinations import Destinations
from samebits.diagnosis.results import Location
from samebits.files import write_atomically
from samebits.inputs.protection import check_unread
from samebits.reports.checks import Checked
from samebits.reports.failing import exit_code, named_findings, unmade
from samebits.reports.junit import write_junit
from samebits.reports.reported import Reported
from samebits.reports.sarif import write_sarif
from samebits.reports.terminal import Terminal
from samebits.reports.writing import write_html, write_json
from samebits.studies.chimera_study import Study
from samebits.workflows.recording import Record
from samebits.workflows.sweeping import Sweep


class CommandOutput(Terminal):
    def __init__(self, files: Destinations, fail_on: str | None) -> None:
        super().__init__()
        self._files = files
        self._fail_on = None if fail_on is None else named_findings(fail_on)

    def save_chimeras(self, chimeras: list[Chimera]) -> None:
        if chimeras and (folder := self._files.chimeras):
            save_chimeras(chimeras, folder)
            self.line(f"Saved {len(chimeras):,} in {folder}: give it to samebits compare to see them split again.")

    def save_script(self, result: Location) -> None:
        file = self._files.script
        if result.script and file:
            check_unread([file], (), may_be_code=file)
            write_atomically(file, result.script.encode())
            self.line(f"Script: {file}")
        elif result.script:
            self.line("A stand-alone script shows the fault: --script FILE writes it, and the reports hold it.")
        elif file:
            self.line(f"There is no script, so {file} was not written.")

    def finish_study(self, result: Study) -> None:
        self.study(result)
        if self._files.json:
            write_json(result, self._files.json)

    def finish(self, result: Reported | Record, sweep: Sweep | None = None) -> NoReturn:
        """A sweep tries conditions that the user does not serve, so it never changes the exit code."""
        files = self._files
        if sweep:
            self.sweep(sweep)
        if files.json:
            write_json(result, files.json, sweep)
        if files.html and isinstance(result, Reported):
            write_html(result, files.html, sweep)
            self.line(f"Report: {files.html}")
        for file, write in ((files.junit, write_junit), (files.sarif, write_sarif)):
            if file and isinstance(result, Checked):
                write(result, file, self._fail_on)
        for sentence in unmade(result, self._fail_on).values():
            self.line(sentence)
        self.line(f"Next: {result.next_step}", "bold")
        raise typer.Exit(exit_code(result, self._fail_on))
