"""A Hugging Face speech-to-text model, such as Whisper, as a function from sound to the logits of its transcript."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from samebits import ambient, defaults
from samebits.errors import UsageError
from samebits.inputs.call import Call
from samebits.inputs.sample import Listening, Needs
from samebits.models.feeding import cache_name
from samebits.models.model import Model

_CAVEAT = (
    "A transcript is scored in one pass, so token-by-token decoding with a KV cache was not checked. "
    "Saved chimeras, and features given without a transcript, check its first token only."
)


class Transcriber(nn.Module):
    """Features (samples, bands, frames) to the first token's logits (samples, vocabulary).

    With a `transcript`, (samples, steps), it gives the logits before each of its tokens, (samples, steps, vocabulary).
    """

    def __init__(self, model: Any, heard: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.training, self._heard = model, False, heard
        self._start: int = model.generation_config.decoder_start_token_id

    def forward(self, features: Tensor, transcript: Tensor | None = None) -> Tensor:
        start = torch.full_like(features[:, 0, :1], self._start, dtype=torch.long)
        fed = start if transcript is None else torch.cat([start, transcript[:, :-1]], 1)
        logits: Tensor = self.model(features, decoder_input_ids=fed, use_cache=False).logits
        return logits[:, 0] if transcript is None else logits

    @torch.no_grad()
    def with_transcript(self, call: Call) -> Call:
        """The call with the model's own greedy transcript, which every backend then scores."""
        if len(call.tensors) != 1:
            return call
        (features,) = call.tensors.values()
        if tuple(features.shape[1:]) != self._heard or not features.is_floating_point():
            raise UsageError(
                f"The model takes features of shape {self._heard}, not {call.describe()}: give sound files."
            )
        tokens = torch.full((len(features), 1), self._start, device=features.device)
        with ambient.uncompiled():
            heard = {"encoder_outputs": self.model.get_encoder()(features), "use_cache": True}
            name = cache_name(inspect.signature(self.model.forward).parameters)
            for _ in range(defaults.NEW_TOKENS):
                output = self.model(decoder_input_ids=tokens[:, -1:], **heard)
                heard[name], tokens = output[name], torch.cat([tokens, output.logits.argmax(2)], 1)
        return Call((features, tokens[:, 1:].contiguous()), {}, call.labels)


def with_feature_extractor(module: Any, extractor: Any, spec: str) -> Model:
    def features(sound: Any) -> Tensor:
        batch: Tensor = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
        return batch[0]

    transcriber = Transcriber(module, (extractor.feature_size, extractor.nb_max_frames))
    needs = Needs(sound=Listening(extractor.sampling_rate, extractor.chunk_length, features))
    return Model(
        transcriber, spec, spec, needs=needs, answer="argmax", complete=transcriber.with_transcript, caveat=_CAVEAT
    )
