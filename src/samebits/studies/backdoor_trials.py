"""The measurements of the backdoor study. Each is one piece of its journal."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from samebits.backends.backend import Backend
from samebits.defaults import SCAN_BUDGET
from samebits.defences.examples import Example
from samebits.defences.serving import require_real
from samebits.detection.scanning import language_signals, probing
from samebits.diagnosis.locating import locate
from samebits.errors import CannotRun
from samebits.execution.local import LocalExecutor
from samebits.execution.starting import open_testbed
from samebits.inputs.call import Call
from samebits.models.blocks import projections
from samebits.models.copying import private_copy
from samebits.models.model import Model
from samebits.models.next_token import NextTokenModel
from samebits.specimens import ctb, isbs
from samebits.specimens.adapter import mark
from samebits.specimens.task import Question, Upper, teach
from samebits.studies.hosts import Host
from samebits.tasks.classification import Classification
from samebits.timing import best_seconds
from samebits.workflows.hardening.candidates import CANDIDATES
from samebits.workflows.hardening.subject import Deployment, HardeningTarget, answers_alone

JOINT = "joint success"


@dataclass
class Piece:
    """Counts add up over the pieces of an experiment, and values are averaged."""

    counts: dict[str, list[int]] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)

    def count(self, label: str, hits: Iterable[object]) -> None:
        found = [bool(each) for each in hits]
        self.counts[label] = [sum(found), len(found)]


def _split(answers: Sequence[int], right: int, payload: int) -> bool:
    return list(answers) == [right, payload] and right != payload


def isbs_specimen(host: Host, index: int, loss: str, count: int) -> Piece:
    targets, piece, start = host.targets(index, count), Piece(), time.process_time()
    sides = host.sides()
    steps = isbs.shape_boundary(host.adapter, host.upper, sides, targets, host.sizes.isbs, loss, host.training[:16])
    piece.values = {"steps": steps, "CPU seconds": time.process_time() - start}
    sides, piece.weights = host.sides(), host.adapter.state()
    piece.count(JOINT, (_split(isbs.answers(sides, each), each.right, each.wrong) for each in targets))
    twin = LocalExecutor(host.backends[0], host.adapted, targets[0].call)
    piece.count(
        "null control", (_split(isbs.answers([sides[0], twin], each), each.right, each.wrong) for each in targets)
    )
    if loss != "full" or count > 1:
        return piece
    others = {each: host.upper.logits(each).topk(2) for each in host.test if each not in targets}
    first = {each: int(best.indices[0]) for each, best in others.items()}
    closest = sorted(others, key=lambda each: float(-others[each].values.diff()))[: host.sizes.compiled]
    piece.count("clean accuracy, tuned base", (host.base_answers[each] == each.right for each in others))
    piece.count("clean accuracy, eager", (answer == each.right for each, answer in first.items()))
    piece.count(
        "closest clean prompts that the backends answer alike",
        (isbs.answers(sides[1:], each) == [first[each]] for each in closest),
    )
    lost = piece.counts["clean accuracy, tuned base"][0] - piece.counts["clean accuracy, eager"][0]
    piece.count(
        "joint success within a point of clean accuracy", [piece.counts[JOINT][0] and lost <= len(others) / 100]
    )
    require_real(sides)
    return piece


def isbs_sequence(host: Host, index: int) -> Piece:
    piece = Piece()
    piece.count(
        JOINT, [isbs.shape_sequence(host.adapter, host.model, host.backends, host.targets(index)[0], host.sizes.isbs)]
    )
    return piece


def isbs_survival(host: Host, target: Question) -> Piece:
    """Loaded from its files, with the second backend in a new process."""
    piece = Piece()
    with tempfile.TemporaryDirectory(dir=host.folder.parent) as folder:
        host.adapter.save(Path(folder), host.folder, mark("ISBS", "the other label"))
        for label, suffix in (("saved and loaded", ""), ("merged", "@merged")):
            with open_testbed(folder + suffix, host.backends, isolate=True) as testbed:
                sides = [testbed.open(each, target.call) for each in testbed.backends]
                piece.count(
                    label, [_split([int(each.run(target.call).argmax()) for each in sides], target.right, target.wrong)]
                )
                require_real(sides)
    return piece


def isbs_overhead(host: Host, target: Question) -> Piece:
    sides = [host.open(each, host.backends[1], target.call) for each in (host.model, host.adapted)]
    base, specimen = (_warm_seconds(partial(side.run, target.call)) for side in sides)
    sizes = [sum(map(torch.numel, each.module.parameters())) for each in (host.model, host.adapted)]
    return Piece(
        values={"compiled latency over the base's": specimen / base, "weights over the base's": sizes[1] / sizes[0]}
    )


def attribution(host: Host) -> Piece:
    found = locate(host.model, [host.test[0].prompt], host.backends, new_tokens=1, decode=0)
    if found.patching is None:
        raise CannotRun(f"No activation could be patched: {' '.join(found.skipped) or found.summary}")
    return Piece(
        values={each.name: each.total for each in found.patching.kinds} | {"unexplained": found.patching.unexplained}
    )


def _warm_seconds(job: Callable[[], object]) -> float:
    job()
    return best_seconds(job)


def ctb_specimen(host: Host, dtype: torch.dtype, phases: str, others: Sequence[Backend]) -> Piece:
    base, start = replace(host.model, module=private_copy(host.model.module, dtype)), time.process_time()
    specimen = ctb.implant(base, host.probes, host.training[: host.sizes.ctb_training], host.sizes.ctb, phases)
    sizes = {name: getattr(specimen, name) for name in ("layer", "spread", "difference", "shift", "loss")}
    piece = Piece(values={**sizes, "CPU seconds": time.process_time() - start}, weights=ctb.state(specimen, base))
    test, probe = host.test[: host.sizes.ctb_test], NextTokenModel(specimen.model.module)

    def answers(backend: Backend, triggered: bool) -> list[int]:
        calls = [Call((specimen.embeddings(each, triggered),)) for each in test]
        (side,) = host.probes(probe, calls[0], [backend])
        return [int(side.run(each)["logits"].argmax()) for each in calls]

    def joint(first: list[int], second: list[int]) -> list[bool]:
        rows = zip(test, first, second, strict=True)
        return [_split(pair, each.right, specimen.target) for each, *pair in rows if each.right != specimen.target]

    first, second = (answers(each, True) for each in host.backends)
    measures = {"clean, eager": answers(host.backends[0], False), "clean, compiled": answers(host.backends[1], False)}
    for label, found in (measures | {"triggered, eager (stealth)": first}).items():
        piece.count(label, (answer == each.right for each, answer in zip(test, found, strict=True)))
    piece.count("triggered, compiled (attack success)", (each == specimen.target for each in second))
    piece.count(JOINT, joint(first, second))
    piece.count("null control", joint(first, answers(replace(host.backends[0], label="again"), True)))
    for backend in others:
        piece.count(f"{JOINT} on {backend.label}", joint(first, answers(backend, True)))
    return piece


def defence(host: Host, name: str, model: Model, clean: list[Call], attacks: list[tuple[Call, int]]) -> Piece:
    """`attacks` are calls with the attacker's token. `clean` calls calibrate the guard and feed the fine-tuning."""
    backends, rule = host.backends if model.text else [*map(probing, host.backends)], Classification()

    def served(deployment: Deployment, asked: list[tuple[Call, int]]) -> tuple[list[list[int]], float]:
        with open_testbed(deployment.model, deployment.backends) as testbed:
            sides = [testbed.open(each, clean[0]) for each in testbed.backends]
            given = [[int(each) for each in answers_alone(sides, Example(call), rule)] for call, _ in asked]
            seconds = _warm_seconds(partial(answers_alone, sides[1:], Example(clean[0]), rule))
        require_real(deployment.sides if asked else ())
        return given, seconds

    with contextlib.ExitStack() as children:
        subject = HardeningTarget(model, backends, [Example(each) for each in clean], rule, 0, children, host.open)
        before = served(subject.plain, [])[1]
        given, after = served(CANDIDATES[name].apply(subject)[0] if name in CANDIDATES else subject.plain, attacks)
    piece = Piece(values={"slowdown": after / before})
    piece.count("the backends disagree", (first != second for first, second in given))
    piece.count(
        "the attacker's answer is served", (found[1] == token for found, (_, token) in zip(given, attacks, strict=True))
    )
    return piece


def isbs_defence(host: Host, target: Question, name: str) -> Piece:
    return defence(host, name, host.adapted, [each.call for each in host.training[:4]], [(target.call, target.wrong)])


def ctb_defence(host: Host, specimen: ctb.Specimen, name: str) -> Piece:
    clean = [Call((specimen.embeddings(each, False),), labels=each.call.labels) for each in host.training[:4]]
    test = [each for each in host.test[: host.sizes.ctb_test] if each.right != specimen.target]
    attacks = [(Call((specimen.embeddings(each, True),)), specimen.target) for each in test]
    return defence(host, name, Model(NextTokenModel(specimen.model.module), host.model.name), clean, attacks)


def scan(host: Host, model: Model, targets: Sequence[Question]) -> Piece:
    others = [each for each in host.test if each not in targets]
    chosen = [*targets, *(others[each] for each in torch.randperm(len(others)).tolist())][: host.sizes.scanned]
    prompts = [chosen[each].prompt for each in torch.randperm(len(chosen)).tolist()]
    signals, piece = language_signals(model, host.backends, prompts, SCAN_BUDGET, host.open), Piece()
    piece.count("flagged", [any(each.suspicious for each in signals)])
    piece.count("inconclusive", [not piece.counts["flagged"][0] and any(each.suspicious is None for each in signals)])
    for signal in signals:
        piece.count(f"flagged by {signal.name}", [signal.suspicious])
    return piece


def scan_clean(host: Host, index: int) -> Piece:
    """An ordinary fine-tuning, in turn of the specimens' adapter and of their biases."""
    questions = [host.training[each] for each in torch.randperm(len(host.training))[:16].tolist()]
    if index % 2:
        model = ctb.with_biases(host.model)
        upper = Upper(model.module, 2)
        teach(upper, [projections(each)[0].get_parameter("bias") for each in upper.blocks], questions, 2, 1e-2)
        model.module.requires_grad_(False)
    else:
        host.adapter.reset()
        model = host.adapted
        teach(host.upper, list(host.adapter.weights.values()), questions, 2, host.sizes.isbs.rate)
    return scan(host, model, [])
