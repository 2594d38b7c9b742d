"""Read each backend's quantised format from its file or module, so that it needs no declaration."""

from dataclasses import dataclass, field, replace

from samebits import floats
from samebits.comparison.findings import Doubt, Finding
from samebits.comparison.results import Fault
from samebits.errors import CannotRun
from samebits.execution.testbed import Testbed
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.readers import open_quantised


@dataclass(frozen=True)
class Formats:
    opened: dict[str, QuantisedModel] = field(default_factory=dict)
    """By label, the quantised backends whose layers could be read."""
    findings: list[Finding] = field(default_factory=list)


def read_formats(testbed: Testbed) -> Formats:
    """The testbed's backends get the format that was read as their `dtype`. A declared float precision stands."""
    formats, changed = Formats(), {}
    for backend in testbed.backends:
        label, declared = backend.label, backend.format
        if backend.is_recording or backend.options.get("is_model") or ("dtype" in backend.options and not declared):
            continue
        try:
            quantised = open_quantised(backend, testbed.model)
        except CannotRun as reason:
            # With a declared format, its outputs can still show a gross fault.
            formats.findings.append(Doubt(label, str(reason), "soundness" if declared else None))
            continue
        if quantised is None:
            continue
        if quantised.format == "int4" and declared not in (None, "int4"):
            message = f"less precision than was asked for, int4 in place of {declared}: drop dtype=, or quantise again"
            formats.findings.append(Fault(label, "precision", message))
        changed[backend] = replace(backend, options=backend.options | {"dtype": floats.QUANTISED[quantised.format]})
        quantised.backend, formats.opened[label] = changed[backend], quantised
    testbed.rebind(changed)
    return formats
