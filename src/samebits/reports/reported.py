"""The results that have a report."""

from samebits.chimeras.results import Search
from samebits.comparison.results import Comparison
from samebits.detection.results import Scan
from samebits.diagnosis.results import Location
from samebits.workflows.audit_results import Audit
from samebits.workflows.hardening.results import Hardening

Reported = Comparison | Search | Audit | Location | Hardening | Scan
