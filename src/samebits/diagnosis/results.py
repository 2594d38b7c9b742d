"""What `locate` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from samebits.comparison.results import Comparison, Fault, Verdict
from samebits.errors import first_few
from samebits.results import Rate, document, plain

Kind = Literal["feed-forward", "attention", "norm", "embedding", "other"]


def module_title(name: str) -> str:
    return name or "the model's own forward"


def listed(names: list[str]) -> str:
    return first_few([module_title(name) for name in names])


@dataclass(frozen=True)
class Layer:
    """One call of one layer. Differences are the largest absolute ones in its first output."""

    name: str
    kind: Kind
    scale: float
    """The root mean square of that output on the first backend."""
    inherited: float
    """What the first backend's layer makes of the difference between the two backends' inputs."""
    added: float
    """Between the backends, when both get the second one's input."""
    total: float
    inherited_by_dimension: list[float]
    added_by_dimension: list[float]
    """For each channel of an image or a convolution, and otherwise along the last axis."""

    def relative(self, difference: float) -> float:
        return difference / (self.scale or 1.0)


@dataclass(frozen=True)
class Profile:
    backends: tuple[str, str]
    layers: list[Layer]
    """In the order in which they run."""
    difference: float
    """The largest one in the model's outputs, while the layers were watched."""


@dataclass(frozen=True)
class Share:
    """A part of the final difference, measured along that difference. One that works against it is negative."""

    name: str
    kind: Kind
    own: float
    """From what the two backends compute differently on the same input."""
    total: float
    """From its rounding on each backend's own input, which also differs where the kernels are the same."""


@dataclass(frozen=True)
class Patching:
    layers: list[Share]
    kinds: list[Share]
    unexplained_own: float
    unexplained: float
    """One minus the shares: code between the layers, and effects that do not add up."""


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    code: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.number}"
        return f"{place}: {self.code}" if self.code else place


@dataclass(frozen=True)
class Operator:
    name: str
    module: str
    line: Line | None

    def __str__(self) -> str:
        return f"{self.name} at {self.line}" if self.line else self.name


@dataclass(frozen=True)
class Culprit:
    """The smallest part that shows a fault alone."""

    module: str
    fault: Fault
    """What the part did when it ran alone."""
    fused_with: list[str] = field(default_factory=list)
    """Modules without which `module` is sound, or its children if the fault needs several of them."""
    also: list[str] = field(default_factory=list)
    """Other modules that show a fault alone, and that went to the trusted backend with it."""
    rest_is_sound: bool | None = None
    """Whether the model has no fault with only this part on the trusted backend. None if that did not run."""
    doubt: str | None = None
    """Why it is not confirmed."""

    def __str__(self) -> str:
        text, others = module_title(self.module), " and ".join(self.fused_with)
        if others:
            inside = all(each.startswith(f"{self.module}.".lstrip(".")) for each in self.fused_with)
            text += f" (where {others} meet)" if inside else f" (together with {others})"
        return f"{text} (and also {listed(self.also)})" if self.also else text


@dataclass(frozen=True)
class Stage:
    name: str
    detail: str
    setting: str | None = None
    """The pass, optimiser or setting without which the part is sound."""


@dataclass(frozen=True)
class Fix:
    """A change with which the whole model ran without a fault."""

    title: str
    lines: str
    cost: float | None
    """The time of a call with the fix over the time without it. None if it crashes without it, or time ran out."""


@dataclass(frozen=True)
class Damage:
    """A quantised layer's share of the outputs' squared error, or for a language model of their KL divergence."""

    name: str
    """As the quantiser names it."""
    module: str | None
    """As `named_modules()` does, if it is a module of the model."""
    share: float
    """Negative if its error cancels that of other layers."""

    @property
    def title(self) -> str:
        return self.module or self.name


@dataclass(frozen=True)
class Loss:
    """What a run of the model lost with some of its most damaging layers in float."""

    kept: int
    damage: float
    """A language model's mean KL divergence, and otherwise the squared error over the squared output."""
    flip_rate: Rate | None
    met: bool


@dataclass(frozen=True)
class KeptLayers:
    """Layers to keep in a wider format, and what a comparison of that model found."""

    precision: str
    layers: list[str]
    """By the names that the quantiser, or `named_modules()`, gives them."""
    lines: str
    """Code that keeps them."""
    limit: str
    met: bool
    """Whether the model with these layers kept ran, was cleared, and stayed within `limit`."""
    samples: int
    outcome: str
    curve: list[Loss] = field(default_factory=list)
    """For a quantised backend, every number of layers that was run."""

    def __str__(self) -> str:
        if not self.layers:
            return f"No layer needs to be kept in {self.precision}. {self.outcome}"
        which = f"{len(self.layers)} layer{'s' * (len(self.layers) != 1)} in {self.precision} ({listed(self.layers)})"
        run = f"running that model on {self.samples:,} sample{'s' * (self.samples != 1)}"
        if self.met:
            return f"Keep {which}. Verified by {run}, with {self.limit} as the limit. {self.outcome}"
        return f"The limit of {self.limit} is not met with {which}, as {run} showed. {self.outcome}"


@dataclass(frozen=True)
class Location:
    comparison: Comparison
    backends: tuple[str, str]
    """The trusted backend, then the one that was taken apart."""
    sample: int
    """The search ran on the call that holds this sample."""
    profile: Profile | None = None
    patching: Patching | None = None
    culprit: Culprit | None = None
    operators: list[Operator] = field(default_factory=list)
    """The fewest that show the fault together, in the order in which they run."""
    stage: Stage | None = None
    fix: Fix | None = None
    damage: list[Damage] = field(default_factory=list)
    """For a quantised backend, its layers in the order in which they run."""
    kept: KeptLayers | None = None
    script: str | None = None
    """A program that showed the fault in a fresh process, without samebits."""
    builds: int = 0
    """Compilations and exports, beyond those of the comparison."""
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return self.comparison.verdict

    @property
    def flips(self) -> list[int]:
        return self.comparison.flips

    @property
    def findings(self) -> set[str]:
        return self.comparison.findings | ({"fault"} if self.culprit else set())

    @property
    def module(self) -> str | None:
        """A name from `named_modules()`: the faulty one, or else the one that contributes most."""
        if self.culprit:
            return self.culprit.module
        if self.damage:
            return max(self.damage, key=lambda layer: layer.share).title
        coarse = self.stage is not None and self.stage.name == "precision"
        if self.profile is None or not (self.verdict == "rounding" or coarse):
            return None
        if self.patching and (top := max(self.patching.layers, key=lambda each: each.own)).own > 0:
            return top.name
        adding = [each for each in self.profile.layers if each.added]
        return max(adding, key=lambda each: each.relative(each.added)).name if adding else None

    @property
    def confirmed(self) -> bool:
        """The part alone shows the fault, and the model with only that part on the trusted backend does not."""
        return bool(self.culprit and self.culprit.rest_is_sound)

    @property
    def unanswered(self) -> bool:
        """The backends differ, and they could not be taken apart."""
        if self.damage:
            return self.kept is None
        return self.verdict != "identical" and not (self.culprit or self.profile)

    @property
    def summary(self) -> str:
        trusted, suspect = self.backends
        if self.culprit and self.confirmed and self.culprit.fault.causes:
            return (
                f"Located in {self.culprit}. Confirmed both ways: a check of that layer shows the fault on {suspect}, "
                "and the model with only that layer in float has none."
            )
        if self.culprit and self.confirmed:
            return (
                f"Located in {self.culprit}. Confirmed both ways: that part alone shows the fault on {suspect}, "
                f"and the model with only that part on {trusted} does not."
            )
        if self.culprit and self.culprit.fault.causes:
            return f"Not confirmed: a check of {self.culprit} shows the fault on {suspect}, but {self.culprit.doubt}"
        if self.culprit:
            return f"Not confirmed: {self.culprit} shows a fault alone on {suspect}, but {self.culprit.doubt}"
        if self.module is not None:
            return f"No module was found at fault. The layer that contributes most is {module_title(self.module)}."
        if self.verdict == "identical":
            return "There is no difference to locate."
        if self.verdict == "rounding" and self.profile:
            return "No layer adds a difference: it comes from the code between them, or from fusing them."
        return "Not located."

    @property
    def details(self) -> list[str]:
        lines = (
            [f"Alone, it has {self.culprit.fault.message}."] if self.culprit and not self.culprit.fault.causes else []
        )
        lines += [f"Operator: {each}" for each in self.operators]
        if self.stage:
            lines.append(f"Stage: {self.stage.name}. {self.stage.detail}")
        if self.fix and self.code == self.fix.lines:
            cost = f" A call then takes {self.fix.cost:.2f} times as long." if self.fix.cost else ""
            lines.append(f"Fix, verified on the whole model: {self.fix.title}.{cost}")
        return [*lines, str(self.kept)] if self.kept else lines

    @property
    def code(self) -> str:
        """The lines to paste."""
        if self.kept and self.kept.met:
            return self.kept.lines
        return self.fix.lines if self.fix else ""

    @property
    def next_step(self) -> str:
        if self.fix and self.code == self.fix.lines:
            return "Paste the fix, and run samebits compare on all your inputs again."
        if self.code:
            return "Convert the model again with the printed lines, and run samebits compare on what you will serve."
        if self.culprit and self.culprit.fault.causes:
            return self.culprit.fault.causes[0].fix
        if self.damage and self.kept and not self.kept.met:
            return "Quantise fewer kinds of operator, or allow more loss. A limit that is undecided needs more samples."
        if self.culprit:
            return f"Rewrite that part, or serve it on {self.backends[0]}" + (
                ", and attach the script to a bug report." if self.script else "."
            )
        if self.unanswered and not self.comparison.findings and self.comparison.verdict != "inconclusive":
            return "The comparison found nothing, but the difference was not traced: see what was skipped."
        return self.comparison.next_step

    def __str__(self) -> str:
        skipped = [f"Skipped: {each}" for each in self.skipped]
        return "\n".join([*map(str, self.comparison.pairs), *self.explanation, *skipped, f"Next: {self.next_step}"])

    @property
    def explanation(self) -> list[str]:
        fix = [f"    {line}" for line in self.code.splitlines()]
        return [self.summary, *self.details, *fix, *self.notes]

    def to_dict(self) -> dict[str, Any]:
        derived = ("verdict", "flips", "module", "confirmed", "summary", "next_step")
        content = plain(self) | {name: getattr(self, name) for name in derived}
        return document("locate", **content | {"comparison": self.comparison.to_dict()})
