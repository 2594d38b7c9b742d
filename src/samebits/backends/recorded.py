"""A run that was saved on another machine or version, as a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from samebits.backends import options as parse
from samebits.backends.options import Options, Parser
from samebits.backends.recording import Recording, StoredText
from samebits.backends.runner import Evidence, Runner
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt
from samebits.models.model import Model
from samebits.models.text import Text

PRECISION_OPTIONS: dict[str, Parser] = {"dtype": parse.dtype, "tf32": parse.switch}


class Recorded(Runner):
    """It cannot be opened: a comparison reads the recording itself, and nothing else has a use for one."""

    summary = "a run saved by samebits record: recorded:file=FILE"
    accepts: ClassVar[dict[str, Parser]] = {"file": lambda text: Recording(parse.file(text))}

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype) -> None:
        raise UsageError(
            f"{options['file']} is a recording, which can only be compared: "
            "to see chimeras on its machine, record there with --probes."
        )

    @classmethod
    def missing(cls, options: Options) -> str | None:
        return None if "file" in options else "it has no recording: write recorded:file=FILE"

    @classmethod
    def typical_options(cls) -> Options:
        return {"file": ""}

    def forward(self, call: Call) -> Any:
        raise NotImplementedError

    def evidence(self) -> Evidence:
        raise NotImplementedError


def precision_options(recording: Recording) -> Options:
    with recording.reading():
        return {key: PRECISION_OPTIONS[key](value) for key, value in recording.manifest.options.items()}


class Absent(nn.Module):
    """In place of the model, where recordings are compared with each other."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("This needs the model itself: name MODEL too.")


class _TokenNumbers:
    chat_template = pad_token_id = None

    @staticmethod
    def decode(tokens: Sequence[int]) -> str:
        return "".join(f"<{each}>" for each in tokens)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RecordedText(Text):
    """Knows the tokens of a recording's own prompts."""

    stored: StoredText
    places: dict[int, int]

    def encode(self, prompt: Prompt, new_tokens: int = 0) -> list[int]:
        return self.stored.tokens[self.places[id(prompt)]]

    def choice_tokens(self, prompt: Prompt) -> list[int]:
        return self.stored.choices[self.places[id(prompt)]]


def stand_in(recording: Recording) -> Model:
    """What a recording knows of its model."""
    manifest, text = recording.manifest, None
    if stored := manifest.text:
        places = {id(prompt): place for place, prompt in enumerate(stored.prompts)}
        text = _RecordedText(stored.kind, _TokenNumbers(), 0, (), stored=stored, places=places)
    return Model(Absent(), manifest.model, classes=tuple(manifest.classes), text=text)
