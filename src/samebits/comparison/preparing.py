"""Before a comparison runs: read the inputs, choose the task, and decide how the sides hold the weights."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from samebits.errors import UsageError
from samebits.execution.testbed import Testbed, check_limit
from samebits.inputs.call import Call
from samebits.inputs.prompts import are_prompts, read_prompts
from samebits.models.copying import private_copy
from samebits.models.model import Model
from samebits.models.state import Behaviour, behaviour
from samebits.models.weights import SMALL, Holding, copies_fit, weight_bytes
from samebits.recordings.format import Recording, is_recording
from samebits.recordings.replay import RecordedExecutor
from samebits.recordings.stand_in import Absent
from samebits.tasks.classification import Classification
from samebits.tasks.driving import Decoding, Job
from samebits.tasks.jobs import call_batches, encode, one_batch, prompt_job
from samebits.tasks.streams import Stream
from samebits.tasks.table import AnswerLike, Unknown, parse_task, task_for
from samebits.tasks.task import Task
from samebits.tasks.transcription import Transcription


@dataclass(frozen=True)
class Prepared:
    task: Task
    job: Job
    holding: Holding
    recordings: dict[str, RecordedExecutor]
    """By label."""


def recording_at(inputs: object) -> Recording | None:
    """The recording that is given as INPUTS, if one is."""
    return Recording(Path(inputs)) if isinstance(inputs, str | os.PathLike) and is_recording(Path(inputs)) else None


def prepare(testbed: Testbed, inputs: object, limit: int | None, answer: AnswerLike, decoding: Decoding) -> Prepared:
    check_limit(limit)
    executors = {backend.label: RecordedExecutor(backend) for backend in testbed.backends if backend.is_recording}
    recordings = [executor.recording for executor in executors.values()]
    if inputs is None and not recordings:
        raise UsageError("There are no inputs: give INPUTS, or a recording among the backends.")
    if inputs is not None and isinstance(testbed.model.module, Absent):
        raise UsageError("Inputs need a model to prepare them: name MODEL, or leave out the inputs too.")
    if source := (recordings[0] if inputs is None else recording_at(inputs)):
        inputs = source.inputs()
    model, decoding = _as_recorded(testbed.model, recordings), _recorded_decoding(decoding, recordings)
    if isinstance(parse_task(answer), Unknown):
        answer = next((named for recording in recordings if (named := recording.manifest.answer) != "auto"), answer)
    sizes = {backend.options["batch"] for backend in testbed.backends if "batch" in backend.options}
    if are_prompts(inputs, model.text):
        prompts = encode(model, read_prompts(inputs, limit), decoding.new_tokens)
        task = task_for(model, answer, on_prompts=True, on_pairs=prompts[0].prompt.pair is not None)
        job = prompt_job(model, prompts, sizes, decoding, testbed.seed)
        shortest = min(prompts, key=lambda encoded: len(encoded.tokens)).prompt
        tried = _try(model, [one_batch(model, [shortest]).call] if weight_bytes(model.module) > SMALL else [], iter(()))
        return Prepared(task, job, _holding(testbed, tried), executors)

    task = task_for(model, answer, on_prompts=False)
    scores_transcript = any(recording.count("call") for recording in recordings)
    calls, total = testbed.calls(inputs, limit, completed=scores_transcript or not isinstance(task, Transcription))
    head = [next(calls)]
    if isinstance(task, Transcription) and len(head[0].tensors) > 1:
        # The call holds a transcript already, which one pass scores.
        task = Classification()
    tried = _try(model, head, calls)
    # A recording says for itself whether its calls were a stream.
    stream = "stream" if tried.keeps_state else None
    if recorded := (recordings[0] if recordings else source if head[0].whole else None):
        stream = recorded.manifest.stream
    if stream and not isinstance(task, Stream):
        task = replace(Stream.parse(stream.partition(":")[2]), answer=task)
    if isinstance(task, Stream) and not isinstance(model.module, Absent):
        # A callable may run the caller's own module, and so move its state on before the reference has copied it.
        testbed.model = replace(model, module=private_copy(model.module, share=not tried.writes_weights))
    batches = call_batches(model, itertools.chain(head, calls), sizes)
    job = Job(batches, total, model.writer, (), isinstance(inputs, str | os.PathLike), sizes, decoding, testbed.seed)
    return Prepared(task, job, _holding(testbed, tried), executors)


def _try(model: Model, head: list[Call], rest: Iterator[Call]) -> Behaviour:
    """Try the model on the first call. If that takes the second one too, it is added to `head`."""

    def second() -> Call | None:
        head.extend(itertools.islice(rest, 1))
        return head[1] if head[1:] else None

    if not head or head[0].whole or isinstance(model.module, Absent):
        return Behaviour()
    return behaviour(model.module, head[0], second)


def _holding(testbed: Testbed, tried: Behaviour) -> Holding:
    if tried.writes_weights or weight_bytes(testbed.model.module) <= SMALL:
        return "private"
    casts = [
        backend.options["dtype"]
        for backend in testbed.backends
        if "dtype" in backend.options and not backend.runner.is_foreign(backend.options)
    ]
    # The reference has a copy in each precision too.
    return "shared" if copies_fit(testbed.model.module, [*casts, *set(casts)]) else "in turns"


def _recorded_decoding(decoding: Decoding, recordings: Sequence[Recording]) -> Decoding:
    """A recording can answer only for as many tokens as it wrote, and for the samples that it decoded."""
    new_tokens = min((recording.new_tokens for recording in recordings if recording.new_tokens), default=None)
    decoded = [recording.decoded for recording in recordings if recording.manifest.traits.keeps_cache]
    recorded = sorted(set.intersection(*map(set, decoded))) if decoded else None
    return Decoding(new_tokens or decoding.new_tokens, decoding.decode, recorded)


def _as_recorded(model: Model, recordings: Sequence[Recording]) -> Model:
    """A recording that names no task holds an embedding model's vectors as pooled, before any later step."""
    if model.text and any(recording.manifest.task is None for recording in recordings):
        return replace(model, text=model.text.pooled_only())
    return model
