"""The tables that the terminal and the HTML page both show, as plain text."""

from collections.abc import Callable
from dataclasses import dataclass

from samebits.chimeras.results import Search
from samebits.comparison.results import Comparison, Pair, SideResult
from samebits.detection.results import Scan
from samebits.diagnosis.results import Location, module_title
from samebits.results import Rate
from samebits.studies.chimera_study import Study
from samebits.tasks.retrieval import COSINE
from samebits.tasks.tokens import KL, SAME_TOKEN
from samebits.workflows.hardening.results import Hardening
from samebits.workflows.sweeping import Sweep

_AMONG_THE_COSTS = ((KL, "mean"), (SAME_TOKEN, "share"), (COSINE, "mean"))


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def _filled(header: list[str], rows: list[list[str]]) -> Table:
    return Table(header, [row for row in rows if any(row[1:])])


def _rows(columns: list[dict[str, str]]) -> list[list[str]]:
    """One for each name that any column has, in the order of the fullest."""
    names = dict.fromkeys(name for each in sorted(columns, key=len, reverse=True) for name in each)
    return [[name, *(each.get(name, "") for each in columns)] for name in names]


def _count(rate: Rate | None) -> str:
    return f"{rate.count:,} of {rate.total:,}" if rate else ""


def _share(rate: Rate | None) -> str:
    return f"{rate.share:.1%} ({_count(rate)})" if rate else ""


def tone(pair: Pair) -> str:
    """The verdict whose colour a pair gets. Changed answers and a broken limit are a warning."""
    return "inconclusive" if pair.verdict != "fault" and (pair.flips or not pair.ok) else pair.verdict


def sides(result: Comparison, details: bool) -> Table:
    cells: dict[str, Callable[[SideResult], str]] = {
        "ran with": lambda side: side.evidence.library if side.evidence else "",
        "precision": lambda side: side.evidence.precision if side.evidence else "",
        "threads": lambda side: str(side.evidence.threads or "its default") if side.evidence else "",
        "work": lambda side: side.evidence.work if side.evidence else "",
        "error against float64": lambda side: f"{max(side.errors.values()):.2g}" if side.errors else "",
        "accuracy": lambda side: _share(side.accuracy),
        "same bits twice": lambda side: {None: "", True: "yes", False: "no"}[side.repeatable],
    }
    rows = [[name, *map(cell, result.sides)] for name, cell in cells.items()]
    if details:
        rows += _rows([side.evidence.details if side.evidence else {} for side in result.sides])
    return _filled(["", *(side.label for side in result.sides)], rows)


def pairs(result: Comparison) -> Table:
    def cells(pair: Pair) -> dict[str, str]:
        found = {}
        if apart := pair.distances:
            found["absolute difference"] = f"at most {apart.max_absolute:.2g}, mean {apart.mean_absolute:.2g}"
        if apart and not pair.quantised:
            found["relative difference"] = f"at most {apart.max_relative:.2g}"
            found["ULP"] = f"at most {apart.max_ulps:,.0f}, median up to {apart.median_ulps:,.0f}"
        found[f"changed answers ({result.answer or 'a count or an order'})"] = str(pair.flip_rate or "")
        found["at risk (close to a tie)"] = _share(pair.at_risk)
        if pair.quantised:
            found |= pair.cost.figures()
        for measure in pair.measures:
            if pair.quantised and (measure.name, measure.kind) in _AMONG_THE_COSTS:
                continue
            found[measure.name] = ", ".join(filter(None, [found.get(measure.name), str(measure)]))
        return found

    header = [f"against {result.sides[0].label}", *(pair.second.label for pair in result.pairs)]
    return _filled(header, _rows([cells(pair) for pair in result.pairs]))


def divergences(pair: Pair, most: int) -> Table:
    rows = [
        [str(each.index), f"{each.step} ({each.how})", "" if each.margin is None else f"{each.margin:.2g}"]
        + [f"{each.shared[-24:]}»{rest[:24]}" for rest in (each.first, each.second)]
        for each in (pair.tokens.divergences[:most] if pair.tokens else [])
    ]
    return Table(["prompt", "first differing token", "margin", pair.first.label, pair.second.label], rows)


def sweep(result: Sweep) -> Table:
    rows = []
    for condition in result.conditions:
        pair = condition.pair
        difference = f"{pair.distances.max_absolute:.2g}" if pair.distances else ""
        rows.append([condition.name, pair.first.label, pair.verdict, _share(pair.flip_rate), difference])
    return Table(["condition", "on", "verdict", "changed answers", "largest difference"], rows)


def chimeras(result: Search, most: int) -> Table:
    rows = [
        [each.name, *map(result.class_name, each.answers.values()), f"{each.change:.3g}"]
        for each in result.chimeras[:most]
    ]
    return Table(
        ["chimera of", *result.backends, "words changed" if result.method == "words" else "largest change"], rows
    )


def layers(result: Location, most: int) -> Table:
    """Those that add most for their size, in the order in which they run."""
    every = result.profile.layers if result.profile else []
    ranked = sorted(range(len(every)), key=lambda place: -every[place].relative(every[place].added))
    rows = [
        [
            f"{place}: {module_title(each.name)}",
            each.kind,
            f"{each.scale:.2g}",
            f"{each.inherited:.2g}",
            f"{each.added:.2g}",
            str(each.added_by_dimension.index(each.added)),
        ]
        for place, each in enumerate(every)
        if each.added and place in ranked[:most]
    ]
    return Table(["layers that add most", "kind", "typical value", "inherits", "adds", "most in dimension"], rows)


def shares(result: Location) -> Table:
    rows = []
    if found := result.patching:
        rows = [[each.name, f"{each.own:z.0%}", f"{each.total:z.0%}"] for each in found.kinds]
        rows.append(["unexplained", f"{found.unexplained_own:z.0%}", f"{found.unexplained:z.0%}"])
    return Table(["share of the final difference", "on the same input", "on each backend's own input"], rows)


def damage(result: Location, most: int) -> Table:
    kept = result.kept.layers if result.kept else []
    ranked = sorted(enumerate(result.damage), key=lambda placed: -placed[1].share)[: max(most, len(kept))]
    rows = [
        [
            f"{place}: {layer.title}",
            "" if layer.name == layer.title else layer.name,
            f"{layer.share:z.1%}",
            "yes" if layer.name in kept else "",
        ]
        for place, layer in ranked
    ]
    header = ["layers that do most damage", "the quantiser's name", "share", "kept in float"]
    return _without_empty_columns(Table(header, rows))


def losses(result: Location) -> Table:
    rows = [
        [str(run.kept), f"{run.damage:.3g}", _share(run.flip_rate), "yes" if run.met else "no"]
        for run in (result.kept.curve if result.kept else [])
    ]
    return _without_empty_columns(Table(["layers in float", "damage", "changed answers", "meets the limit"], rows))


def _without_empty_columns(table: Table) -> Table:
    kept = [place for place in range(len(table.header)) if any(row[place] for row in table.rows)]
    return Table([table.header[place] for place in kept], [[row[place] for place in kept] for row in table.rows])


def defences(result: Hardening) -> Table:
    before, rows = result.undefended.accuracy, []
    for each in (each for each in (result.undefended, *result.trials) if each.slowdown is not None):
        change = f"{100 * (each.accuracy.share - before.share):+.1f} points" if each.accuracy and before else ""
        splits = [_count(each.flips), _count(each.survivors), _count(each.attacked), "yes" if each.same_bits else "no"]
        rows.append([each.defence, *splits, _count(each.changed), change, f"{each.slowdown:.2f}"])
    header = [
        "defence",
        "inputs split",
        "old chimeras",
        "new chimeras",
        "same bits",
        "answers changed",
        "accuracy",
        "slowdown",
    ]
    return _without_empty_columns(Table(header, rows))


def signals(result: Scan) -> Table:
    return Table(["signal", "found", "evidence"], [[each.name, each.finding, each.evidence] for each in result.signals])


def probes(result: Comparison, most: int) -> Table:
    rows = [[each.name, *map(str, each.answers.values()), f"{each.change:.3g}"] for each in result.chimeras[:most]]
    return Table(["probe of", *(side.label for side in result.sides), "largest change"], rows)


def study(result: Study) -> dict[str, Table]:
    header = [
        "model",
        "backends",
        "experiment",
        "count",
        "share",
        "95% interval",
        "median passes",
        "CPU s a sample",
        "",
    ]
    found: dict[str, Table] = {}
    for row in result.rows:
        rate = row.rate
        cells = [_count(rate), f"{rate.share:.2%}", f"{rate.low:.1%} to {rate.high:.1%}"] if rate else [""] * 3
        costs = [
            f"{row.median_passes:,.0f}" if row.median_passes else "",
            f"{row.cpu_seconds / rate.total:.3g}" if row.cpu_seconds and rate else "",
        ]
        found.setdefault(row.table, Table(header, [])).rows.append(
            [row.subject, " ".join(row.backends), row.label, *cells, *costs, row.note]
        )
    return {title: _without_empty_columns(table) for title, table in found.items()}
