"""Hugging Face speech-to-text models: those with a decoder, such as Whisper, and those with a CTC head."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits.errors import UsageError
from samebits.inputs.sample import InputSpec, Listening
from samebits.models.model import Model
from samebits.models.text import Text, TokenNumbers

_CTC_SECONDS = 30
_SHORTEST_SECONDS = 0.1
"""A shorter sound is filled up with silence, since the model's first convolutions need that much."""


class Transcriber(nn.Module):
    """Features (samples, bands, frames) to the first token's logits (samples, vocabulary).

    With a `transcript`, (samples, steps), it gives the logits before each of its tokens, (samples, steps, vocabulary).
    With the Hugging Face model's own keywords, it gives that model's output.
    """

    def __init__(self, model: Any, heard: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.training, self._heard = model, False, heard
        self._start: int = model.generation_config.decoder_start_token_id

    def forward(self, features: Tensor | None = None, transcript: Tensor | None = None, **keywords: Any) -> Any:
        given = keywords.get("input_features", features)
        if given is not None and (tuple(given.shape[1:]) != self._heard or not given.is_floating_point()):
            raise UsageError(
                f"The model takes features of shape {self._heard}, not {tuple(given.shape[1:])}: give sound files."
            )
        if features is None:
            return self.model(**keywords)
        start = torch.full_like(features[:, 0, :1], self._start, dtype=torch.long)
        fed = start if transcript is None else torch.cat([start, transcript[:, :-1]], 1)
        logits = self.model(features, decoder_input_ids=fed, use_cache=False).logits
        return logits[:, 0] if transcript is None else logits


def with_decoder(module: Any, extractor: Any, tokenizer: Any, spec: str) -> Model:
    def features(sound: Any) -> Tensor:
        batch: Tensor = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
        return batch[0]

    transcriber = Transcriber(module, (extractor.feature_size, extractor.nb_max_frames))
    needs = InputSpec(sound=Listening(extractor.sampling_rate, extractor.chunk_length, features))
    writer = Text.of(module, tokenizer or TokenNumbers(), None, spec)
    writer = replace(writer, context=module.config.max_target_positions)
    return Model(transcriber, spec, spec, needs=needs, answer="transcript", writer=writer)


def with_ctc_head(module: Any, extractor: Any, spec: str) -> Model:
    rate = extractor.sampling_rate

    def features(sound: Any) -> Tensor:
        filled = np.pad(sound, (0, max(0, int(rate * _SHORTEST_SECONDS) - len(sound))))
        batch: Tensor = extractor(filled, sampling_rate=rate, return_tensors="pt")[module.main_input_name]
        return batch[0]

    needs = InputSpec(sound=Listening(rate, _CTC_SECONDS, features))
    return Model(module, spec, spec, needs=needs, answer=f"ctc:{module.config.pad_token_id or 0}")
