"""What differs between the circumstances of a recording and those of the run that it is compared with."""

from dataclasses import dataclass

from samebits.comparison.results import Change, SideResult
from samebits.environment import FEATURES
from samebits.models.copying import combined_digest


@dataclass(frozen=True)
class Circumstances:
    side: SideResult
    environment: dict[str, str]
    weights: dict[str, str]

    @property
    def facts(self) -> dict[str, str]:
        facts = {"backend": self.side.label, **self.environment}
        if evidence := self.side.evidence:
            package, _, version = evidence.library.partition(" ")
            if not facts.get(package, "\0").startswith(version):
                facts["library"] = evidence.library
            facts |= {"precision": evidence.precision, "threads": str(evidence.threads or "default")} | evidence.details
        facts["weights"] = combined_digest(self.weights)[:12]
        return {what: fact for what, fact in facts.items() if what not in ("batch sizes", "file")}


def changes(first: Circumstances, second: Circumstances) -> list[Change]:
    one, other, found = first.facts, second.facts, []
    for what in (what for what in one if what in other and one[what] != other[what]):
        if what == FEATURES:
            ours, theirs = set(one[what].split()), set(other[what].split())
            found.append(Change(what, *(" ".join(sorted(only)) or "none" for only in (ours - theirs, theirs - ours))))
        else:
            found.append(Change(what, one[what], other[what]))
    return found
