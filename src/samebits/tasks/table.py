"""The table of tasks, and the one place that decides which task a model has."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from samebits import trees
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.models.model import Model
from samebits.tasks.classification import Classification, Threshold, TopClasses
from samebits.tasks.ctc import Ctc
from samebits.tasks.detection import Detection, detections
from samebits.tasks.driving import Batch
from samebits.tasks.generation import Generation
from samebits.tasks.plain import CustomAnswer, Integers, NoAnswer, is_integer
from samebits.tasks.ranking import Ranking
from samebits.tasks.regression import Regression
from samebits.tasks.retrieval import Retrieval
from samebits.tasks.segmentation import Segmentation
from samebits.tasks.spans import NAMES, Spans
from samebits.tasks.streams import Stream
from samebits.tasks.tagging import Tagging
from samebits.tasks.task import Task, named, scores
from samebits.tasks.transcription import Transcription

TASKS: list[type[Task]] = [
    Classification,
    TopClasses,
    Threshold,
    Segmentation,
    Detection,
    Tagging,
    Spans,
    Ranking,
    Retrieval,
    Regression,
    Ctc,
    Generation,
    Transcription,
    Stream,
    Integers,
    NoAnswer,
]
AnswerLike = Task | str | Callable[[Any], Any] | None


@dataclass(frozen=True)
class Unknown(Task):
    """Stands for a task until `settled` has seen the model's outputs."""

    form = "auto"


def parse_task(answer: AnswerLike) -> Task:
    if isinstance(answer, Stream):
        return replace(answer, answer=parse_task(answer.answer))
    if isinstance(answer, Task):
        return answer
    if answer is None or callable(answer):
        return NoAnswer() if answer is None else CustomAnswer(answer)
    word, _, argument = (part.strip() for part in str(answer).partition(":"))
    kinds = {kind.form.partition(":")[0]: kind for kind in TASKS} | {Unknown.form: Unknown}
    try:
        return parse_task(kinds[word.lower()].parse(argument))
    except (KeyError, ValueError):
        forms = ", ".join(kind.form for kind in TASKS)
        raise UsageError(f"{answer!r} is not an answer: write one of {forms}.") from None


def storable_name(task: Task) -> str:
    """A name that `parse_task` reads back on another machine."""
    return task.name if type(task) in TASKS else "auto"


def own_task(model: Model) -> Task:
    """The task that the model was made for, as far as its kind tells."""
    return parse_task(model.answer or "auto")


def task_for(model: Model, answer: AnswerLike, on_prompts: bool, on_pairs: bool = False) -> Task:
    """The user's `answer`, or else the model's own task."""
    asked, own = parse_task(answer), own_task(model)
    if on_pairs and isinstance(own, Regression):
        # One score for a pair of texts is a reranker's.
        own = Ranking()
    if model.text and not on_prompts and isinstance(own, Generation | Retrieval):
        # Given tensors, a text model makes one plain pass.
        own = Unknown()
    if isinstance(own, Generation) and type(asked) in (Unknown, Classification, type(own)):
        return own
    if isinstance(own, Generation) and on_prompts:
        raise UsageError("A language model's answer is its tokens and its choice: drop answer (--answer).")
    if isinstance(asked, Generation):
        raise UsageError(f"The answer {asked.name} is for a Hugging Face model that writes: set another answer.")
    if isinstance(asked, Stream) and isinstance(asked.answer, Unknown):
        return replace(asked, answer=own.answering)
    if isinstance(asked, Detection) and isinstance(own, Detection):
        return replace(asked, sigmoid=own.sigmoid)
    return own if isinstance(asked, Unknown) else asked


def margin_task(model: Model, answer: AnswerLike, on_prompts: bool, example: tuple[Call, Any] | None = None) -> Task:
    """The task for a command that works on margins. A model that writes has one decision for each token.

    `example` is a call and the model's output for it, from which an unknown task is guessed.
    """
    task = task_for(model, answer, on_prompts).answering
    if isinstance(task, Unknown) and example:
        guess = settled(task, trees.leaves(example[1]), Batch.of(example[0]))
        task = task if isinstance(guess, NoAnswer | Integers) else guess
    if isinstance(task, Unknown | Generation):
        return Classification(assumed=isinstance(task, Unknown))
    if not task.has_margin:
        raise UsageError(task.no_margin)
    return task


def settled(task: Task, outputs: trees.Leaves, batch: Batch) -> Task:
    """The task, once the model's outputs for a batch have been seen."""
    if not outputs:
        return NoAnswer(assumed=True)
    if type(task) is Classification and scores(outputs).ndim > 3:
        return Segmentation()
    return _guessed(outputs, batch) if isinstance(task, Unknown) else task


def _guessed(outputs: trees.Leaves, batch: Batch) -> Task:
    values = scores(outputs)
    if named(outputs, "boxes", "pred_boxes") is not None and detections(outputs):
        return Detection(assumed=True)
    if all(named(outputs, name) is not None for name in NAMES):
        return Spans(assumed=True)
    # torchvision's segmentation models name their logits so.
    if outputs.keys() - {"aux"} == {"out"} and values.ndim == 4:
        return Segmentation(assumed=True)
    if len(outputs) == 1 or "logits" in outputs:
        per_sample = values.ndim == 2 and batch.call.rows in (None, len(values)) and values.shape[1] > 1
        if per_sample and values.is_floating_point():
            return Classification(assumed=True)
    return (Integers if any(map(is_integer, outputs.values())) else NoAnswer)(assumed=True)
