"""The files that a command writes."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from samebits.inputs.protection import check_apart, check_unread
from samebits.settings import settings_file


@dataclass(frozen=True)
class Destinations:
    json: Path | None = None
    html: Path | None = None
    junit: Path | None = None
    sarif: Path | None = None
    script: Path | None = None
    recording: Path | None = None
    chimeras: Path | None = None
    """A folder."""
    study: Path | None = None
    """A folder."""

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.json, self.html, self.junit, self.sarif, self.script, self.recording) if file]

    def check(self, reads: Iterable[Path]) -> None:
        inside = [self.chimeras and self.chimeras / "chimera.png", self.study and self.study / "study.json"]
        check_apart([*self.files, *filter(None, inside)])
        check_unread(self.files, [*reads, *filter(None, [settings_file(Path.cwd())])], self.script)
