"""The supervisor (section 4.4 of the backdoor paper): check served answers against the validated configuration."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from samebits import trees
from samebits.backends.backend import BackendLike
from samebits.defences.second_opinion import COUNTING, Again, SecondOpinion, replaced
from samebits.defences.serving import Forward, Serving
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.models.loading import ModelLike, load_model
from samebits.tasks.table import AnswerLike, margin_task
from samebits.tasks.task import Task, by_sample, scores


@dataclass
class Checks:
    served: int = 0
    checked: int = 0
    corrected: int = 0


class _Keywords:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(Call(args, kwargs))


class Supervisor(SecondOpinion):
    def __init__(self, model: nn.Module, validated: Forward, serve: Forward | None, share: float, task: Task) -> None:
        super().__init__(model, serve, share, validated)
        self._reference = (_Keywords(validated),)
        self.counts, self._task = Checks(), task

    def weights_changed(self) -> None:
        if not all(isinstance(forward, Serving) and not forward.is_foreign for forward in self._forwards):
            raise UsageError(
                "The model's weights changed, and a backend runs your own file or function, which may hold the old "
                "ones: update it, and make the supervisor again."
            )
        super().weights_changed()

    def settle(self, served: trees.Leaves, again: Again) -> trees.Leaves:
        samples = len(scores(served))
        rows = self.chance(samples).nonzero()[:, 0]
        with COUNTING:
            self.counts.served += samples
        if not len(rows):
            return {}
        truth = again(rows)
        given, right = self._task.answers(served)[rows].cpu(), self._task.answers(truth).cpu()
        with COUNTING:
            self.counts.checked += len(rows)
            self.counts.corrected += int(by_sample(given != right, len(rows)).any(1).sum())
        return replaced(served, rows, truth)


def supervisor(
    model: ModelLike,
    validated: BackendLike = "eager",
    *,
    serve: BackendLike | None = None,
    share: float = 1.0,
    answer: AnswerLike = "auto",
) -> Supervisor:
    """A module that gives the validated backend's outputs for a random `share` of its samples."""
    loaded = load_model(model)
    task = margin_task(loaded, answer, on_prompts=loaded.text is not None)
    return Supervisor(
        loaded.module, Serving(loaded, validated), None if serve is None else Serving(loaded, serve), share, task
    )
