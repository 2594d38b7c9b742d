"""Find the smallest modules that show a fault alone. Each level of the module tree takes one compilation."""

from samebits.diagnosis.trials import BackendUnderTest
from samebits.diagnosis.visits import Visit


def faulty_visits(subject: BackendUnderTest, visits: list[Visit]) -> list[Visit]:
    known = {name for name, _ in subject.model.named_modules()}
    visits = [each for each in visits if each.name in known]
    return [visits[place] for place in subject.faulty([subject.part(each) for each in visits])]


def _opened(visit: Visit) -> tuple[list[Visit], list[Visit]]:
    """Its children, with any that holds most of it replaced by its own; and those, innermost first."""
    bulk = next((each for each in visit.children if each.children and 2 * each.size > visit.size > 16), None)
    if bulk is None:
        return visit.children, []
    inner, wrappers = _opened(bulk)
    place = visit.children.index(bulk)
    return [*visit.children[:place], *inner, *visit.children[place + 1 :]], [*wrappers, bulk]


def smallest(subject: BackendUnderTest, visits: list[Visit]) -> list[Visit]:
    """For visits that show a fault, the innermost ones that still do."""
    opened = {visit: _opened(visit) for visit in visits}
    inner = faulty_visits(subject, [child for children, _ in opened.values() for child in children])
    deeper = smallest(subject, inner) if inner else []
    found = []
    for visit, (_, wrappers) in opened.items():
        within = set(visit.walk())
        found += [each for each in deeper if each in within] or [
            next((each for each in wrappers if faulty_visits(subject, [each])), visit)
        ]
    return found
