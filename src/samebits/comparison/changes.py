"""What differs between the circumstances of a recording and those of the run that it is compared with."""

from collections.abc import Iterator

from samebits.comparison.replay import RecordedWitness
from samebits.comparison.results import Change, SideResult
from samebits.comparison.witness import Witness
from samebits.environment import FEATURES
from samebits.models.copying import combined_digest


def _facts(witness: Witness, side: SideResult) -> dict[str, str]:
    facts = dict(witness.environment())
    if evidence := side.evidence:
        package, _, version = evidence.library.partition(" ")
        if not facts.get(package, "\0").startswith(version):
            facts["library"] = evidence.library
        facts |= {"precision": evidence.precision, "threads": str(evidence.threads or "default"), **evidence.details}
    return {what: fact for what, fact in facts.items() if what not in ("batch sizes", "file")}


def changes(first: Witness, second: Witness, sides: dict[Witness, SideResult]) -> list[Change]:
    """Empty unless one of the two is a recording."""
    recorded = [each for each in (first, second) if isinstance(each, RecordedWitness)]
    if not recorded:
        return []

    def differing() -> Iterator[Change]:
        names = [
            each.then.label if isinstance(each, RecordedWitness) else each.backend.label for each in (first, second)
        ]
        one, other = ({"backend": name} | _facts(w, sides[w]) for w, name in zip((first, second), names, strict=True))
        for what in (each for each in one if each in other and one[each] != other[each]):
            if what == FEATURES:
                ours, theirs = set(one[what].split()), set(other[what].split())
                yield Change(what, *(" ".join(sorted(each)) or "none" for each in (ours - theirs, theirs - ours)))
            else:
                yield Change(what, one[what], other[what])
        if any(each.other_weights for each in recorded):
            yield Change("weights", *(combined_digest(each.weights())[:12] for each in (first, second)))

    return list(differing())
