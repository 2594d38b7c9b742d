"""Read each backend's quantised format from its file or module, so that it needs no declaration."""

from dataclasses import dataclass, field, replace

from samebits import floats
from samebits.backends import served
from samebits.backends.backend import Backend
from samebits.comparison.findings import Doubt, Finding
from samebits.comparison.results import Fault
from samebits.errors import CannotRun, SamebitsError
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.quantisation.model import QuantisedModel
from samebits.quantisation.readers import open_quantised


@dataclass(frozen=True)
class Formats:
    opened: dict[str, QuantisedModel] = field(default_factory=dict)
    """By label, the quantised backends whose layers could be read."""
    findings: list[Finding] = field(default_factory=list)


def read_formats(testbed: Testbed, example: Call) -> Formats:
    """The testbed's backends get the format that was read as their `dtype`. A declared float precision stands."""
    formats, changed = Formats(), {}
    for backend in testbed.backends:
        label, declared = backend.label, backend.format
        if backend.is_recording or backend.options.get("is_model") or ("dtype" in backend.options and not declared):
            continue
        if not _may_load(testbed, backend, example):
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


def _may_load(testbed: Testbed, backend: Backend, example: Call) -> bool:
    """A callable that is kept out of this process is loaded into it only if there may be layers to read."""
    if backend.runner is not served.Served or not isinstance(backend.options["call"], str):
        return True
    if not testbed.is_here(backend):
        return backend.is_quantised and "resource" not in backend.options
    if not testbed.is_in_child(backend):
        return True
    try:
        evidence = testbed.open(backend, example).evidence()
    except SamebitsError:
        # The comparison meets the same failure, and reports it.
        return False
    kind = evidence.details[served.KIND] if evidence else served.FUNCTION
    return kind == served.QUANTISED_MODULE or (backend.is_quantised and kind != served.FUNCTION)
