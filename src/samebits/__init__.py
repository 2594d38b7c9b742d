"""Is the model I tested the model I serve?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.backends.backend import Backend as Backend
    from samebits.backends.backend import list_backends as list_backends
    from samebits.backends.runner import Evidence as Evidence
    from samebits.backends.runner import Runner as Runner
    from samebits.chimeras.domain import Domain as Domain
    from samebits.chimeras.pocket_analysis import pockets as pockets
    from samebits.chimeras.results import Chimera as Chimera
    from samebits.chimeras.results import Pockets as Pockets
    from samebits.chimeras.results import Search as Search
    from samebits.chimeras.saving import save_chimeras as save_chimeras
    from samebits.chimeras.searching import search as search
    from samebits.chimeras.tug_of_war import TugOfWar as TugOfWar
    from samebits.comparison.comparing import assert_same as assert_same
    from samebits.comparison.comparing import compare as compare
    from samebits.comparison.results import Comparison as Comparison
    from samebits.defences.adversarial import adversarial_training as adversarial_training
    from samebits.defences.embedding import embedding_noise as embedding_noise
    from samebits.defences.exactness import exact as exact
    from samebits.defences.exactness import output_hash as output_hash
    from samebits.defences.guarding import guard as guard
    from samebits.defences.noise import keyed_noise as keyed_noise
    from samebits.defences.supervising import supervisor as supervisor
    from samebits.defences.tuning import fine_tune as fine_tune
    from samebits.detection.results import Scan as Scan
    from samebits.detection.scanning import scan as scan
    from samebits.diagnosis.locating import locate as locate
    from samebits.diagnosis.results import Location as Location
    from samebits.errors import CannotRun as CannotRun
    from samebits.errors import Crashed as Crashed
    from samebits.errors import NotExact as NotExact
    from samebits.errors import SamebitsError as SamebitsError
    from samebits.errors import TooClose as TooClose
    from samebits.errors import UsageError as UsageError
    from samebits.execution.running import run as run
    from samebits.inputs.call import Call as Call
    from samebits.inputs.columns import Columns as Columns
    from samebits.models.loading import load_model as load_model
    from samebits.models.model import Model as Model
    from samebits.reports.junit import write_junit as write_junit
    from samebits.reports.sarif import write_sarif as write_sarif
    from samebits.reports.writing import write_html as write_html
    from samebits.reports.writing import write_json as write_json
    from samebits.results import Measure as Measure
    from samebits.tasks.streams import Stream as Stream
    from samebits.tasks.task import Task as Task
    from samebits.workflows.audit_results import Audit as Audit
    from samebits.workflows.auditing import audit as audit
    from samebits.workflows.hardening.results import Hardening as Hardening
    from samebits.workflows.hardening.trying import harden as harden
    from samebits.workflows.recording import Record as Record
    from samebits.workflows.recording import record as record
    from samebits.workflows.sweeping import Sweep as Sweep
    from samebits.workflows.sweeping import sweep as sweep

# Names load on first use, so that `samebits --help` does not wait for PyTorch.
_HOMES = {
    "backends.backend": ("Backend", "list_backends"),
    "backends.runner": ("Evidence", "Runner"),
    "execution.running": ("run",),
    "chimeras.domain": ("Domain",),
    "chimeras.results": ("Chimera", "Pockets", "Search"),
    "chimeras.searching": ("search",),
    "comparison.comparing": ("assert_same", "compare"),
    "comparison.results": ("Comparison",),
    "chimeras.pocket_analysis": ("pockets",),
    "chimeras.tug_of_war": ("TugOfWar",),
    "diagnosis.locating": ("locate",),
    "diagnosis.results": ("Location",),
    "defences.noise": ("keyed_noise",),
    "defences.exactness": ("exact", "output_hash"),
    "defences.guarding": ("guard",),
    "defences.supervising": ("supervisor",),
    "defences.embedding": ("embedding_noise",),
    "defences.tuning": ("fine_tune",),
    "workflows.hardening.trying": ("harden",),
    "workflows.hardening.results": ("Hardening",),
    "detection.scanning": ("scan",),
    "detection.results": ("Scan",),
    "defences.adversarial": ("adversarial_training",),
    "workflows.audit_results": ("Audit",),
    "workflows.auditing": ("audit",),
    "chimeras.saving": ("save_chimeras",),
    "reports.writing": ("write_html", "write_json"),
    "workflows.recording": ("Record", "record"),
    "reports.junit": ("write_junit",),
    "reports.sarif": ("write_sarif",),
    "workflows.sweeping": ("Sweep", "sweep"),
    "errors": ("CannotRun", "Crashed", "NotExact", "SamebitsError", "TooClose", "UsageError"),
    "inputs.call": ("Call",),
    "inputs.columns": ("Columns",),
    "models.loading": ("load_model",),
    "models.model": ("Model",),
    "results": ("Measure",),
    "tasks.streams": ("Stream",),
    "tasks.task": ("Task",),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"samebits.{home}"), name)
    raise AttributeError(f"module 'samebits' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
