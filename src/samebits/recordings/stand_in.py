"""What a recording knows of its model, for comparing recordings without it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from samebits.errors import UsageError
from samebits.inputs.prompts import Prompt
from samebits.models.model import Model
from samebits.models.text import Encoded, Text, TokenNumbers, label_of
from samebits.recordings.format import Recording

_FIRST_TASKS = {"causal": "tokens", "embedding": "neighbours"}
"""By the kind of text model, for recordings that name no task."""


class Absent(nn.Module):
    """In place of the model's module."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("This needs the model itself: name MODEL too.")


@dataclass(frozen=True, eq=False, kw_only=True)
class _RecordedText(Text):
    """Knows the tokens of the recording's own prompts, by their `repr`."""

    encoded: dict[str, Encoded]

    def read(self, prompt: Prompt, new_tokens: int = 0, classes: Sequence[str] = ()) -> Encoded:
        return self.encoded[repr(prompt)]


def stand_in(recording: Recording) -> Model:
    manifest, classes = recording.manifest, tuple(recording.manifest.classes)
    if not (stored := manifest.text):
        writer = Text("causal", TokenNumbers(), recording.new_tokens, ()) if recording.new_tokens else None
        return Model(Absent(), manifest.model, classes=classes, answer=manifest.task, writer=writer)
    passages = [range(*ends) for ends in stored.passages] or [range(0)] * len(stored.prompts)
    encoded = {
        repr(prompt): Encoded(prompt, tokens, choices=choices, passage=passage, label=label_of(prompt, classes))
        for prompt, tokens, choices, passage in zip(
            stored.prompts, stored.tokens, stored.choices, passages, strict=True
        )
    }
    text = _RecordedText(stored.kind, TokenNumbers(), 0, (), encoded=encoded)
    return Model(
        Absent(), manifest.model, classes=classes, text=text, answer=manifest.task or _FIRST_TASKS.get(stored.kind)
    )
