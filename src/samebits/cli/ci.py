"""The files that a CI system reads."""

from collections.abc import Collection, Iterable
from pathlib import Path

from samebits.errors import UsageError
from samebits.files import check_writable
from samebits.reports.checks import Checked
from samebits.reports.junit import write_junit
from samebits.reports.sarif import write_sarif


def check_destinations(files: Iterable[Path | None], others: Iterable[Path | None]) -> None:
    """Now, so that no work is lost to a bad path and no input to a report."""
    wanted = [file for file in files if file]
    taken = [file.resolve() for file in (*wanted, *others) if file]
    for file in wanted:
        check_writable(file)
        if taken.count(file.resolve()) > 1:
            raise UsageError(f"{file} is also another input or output of this command: name a file of its own.")


class CiFiles:
    def __init__(self, junit: Path | None, sarif: Path | None, others: Iterable[Path | None]) -> None:
        check_destinations([junit, sarif], others)
        self._writers = [(junit, write_junit), (sarif, write_sarif)]

    def write(self, result: Checked, fail_on: Collection[str] | None = None) -> None:
        for file, write in self._writers:
            if file:
                write(result, file, fail_on)
