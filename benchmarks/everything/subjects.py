"""Six models that nothing in samebits was tuned to, their inputs, and the bare forward passes that jobs are held to.

The bare passes use Transformers alone. `python subjects.py MODEL INPUTS COUNT PASSES` runs them as a whole program.
"""

import itertools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from PIL import Image


@dataclass(frozen=True)
class Subject:
    repository: str
    auto: str
    inputs: str
    small: int = 4
    head: str | None = None
    """An encoder has no answer to split or guard, so for those jobs it gets this head, with seeded weights."""


SUBJECTS = {
    "ResNet-50": Subject("microsoft/resnet-50", "AutoModelForImageClassification", "images"),
    "DINOv2": Subject("facebook/dinov2-small", "AutoModel", "images", head="AutoModelForImageClassification"),
    "BERT": Subject("google-bert/bert-base-uncased", "AutoModel", "prompts", head="AutoModelForSequenceClassification"),
    "GPT-2": Subject("openai-community/gpt2", "AutoModelForCausalLM", "prompts"),
    "Flan-T5": Subject("google/flan-t5-small", "AutoModelForSeq2SeqLM", "prompts"),
    "Whisper": Subject("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "sounds", small=1),
}
PROCESSORS = {"images": "AutoImageProcessor", "prompts": "AutoTokenizer", "sounds": "AutoFeatureExtractor"}


class Bare:
    def __init__(self, subject, inputs):
        self.subject, self.inputs = subject, Path(inputs)
        self.module = getattr(transformers, subject.auto).from_pretrained(subject.repository).eval()
        self.processor = getattr(transformers, PROCESSORS[subject.inputs]).from_pretrained(subject.repository)
        if subject.auto == "AutoModelForCausalLM":
            self.processor.pad_token, self.processor.padding_side = self.processor.eos_token, "left"

    def save_with_head(self, folder):
        torch.manual_seed(0)
        labels = (
            {"id2label": dict(enumerate(self._prompts()[0]["choices"]))} if self.subject.inputs == "prompts" else {}
        )
        headed = getattr(transformers, self.subject.head).from_pretrained(self.subject.repository, **labels)
        headed.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def _prompts(self):
        return list(map(json.loads, self.inputs.read_text().splitlines()))

    def batches(self, count, size=None):
        """The first samples as the model's keywords, in batches as large as samebits makes them."""
        if self.subject.inputs == "prompts":
            items = [each["prompt"] for each in self._prompts()]
        else:
            items = sorted(each for each in self.inputs.iterdir() if each.suffix != ".csv")
        items, size = items[:count], size or (8 if self.subject.inputs == "prompts" else 16)
        return [self._processed(items[start : start + size]) for start in range(0, count, size)]

    def _processed(self, items):
        if self.subject.inputs == "prompts":
            return dict(self.processor(items, padding=True, return_token_type_ids=False, return_tensors="pt"))
        if self.subject.inputs == "images":
            return dict(self.processor([Image.open(each).convert("RGB") for each in items], return_tensors="pt"))
        import soundfile
        from scipy.signal import resample_poly

        sounds = [resample_poly(sound, 16000, rate) for sound, rate in map(soundfile.read, items)]
        return dict(self.processor(sounds, sampling_rate=16000, return_tensors="pt"))

    def one_pass(self, batch):
        """The keywords of a single forward pass, which for a model that writes gives the first token."""
        if not self.module.config.is_encoder_decoder:
            return batch | ({"use_cache": False, "logits_to_keep": 1} if self.module.can_generate() else {})
        start = torch.full((len(next(iter(batch.values()))), 1), self.module.generation_config.decoder_start_token_id)
        return batch | {"decoder_input_ids": start, "use_cache": False}

    @torch.no_grad()
    def passes(self, batches):
        for batch in batches:
            self.module(**self.one_pass(batch))

    @torch.no_grad()
    def answer(self, batches):
        """What one backend does in a comparison by hand: a pass, or 16 greedy tokens."""
        for batch in batches:
            if self.module.can_generate():
                # Whisper's own `generate` runs the encoder once more, to detect the language.
                transformers.GenerationMixin.generate(self.module, **batch, max_new_tokens=16, do_sample=False)
            else:
                self.module(**batch)


if __name__ == "__main__":
    name, inputs, count, repeats = sys.argv[1:]
    bare = Bare(SUBJECTS[name], inputs)
    for batches in itertools.repeat(bare.batches(int(count)), int(repeats)):
        bare.answer(batches)
