"""What the search over text may do: screen on an eager float32 model, and confirm strings on the real backends."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samebits import ambient
from samebits.chimeras import vocabulary
from samebits.chimeras.open_backends import OpenBackends
from samebits.chimeras.results import Chimera
from samebits.errors import CannotRun, UsageError
from samebits.execution.testbed import Testbed
from samebits.inputs.call import Call
from samebits.inputs.prompts import Prompt
from samebits.models.copying import private_copy
from samebits.tasks.jobs import one_batch, text_of


class TextSearchTarget(OpenBackends):
    def __init__(self, testbed: Testbed, example: Prompt) -> None:
        self.text = text = text_of(testbed.model)
        if len(testbed.backends) != 2 or not text.tokenizer.is_fast:
            raise UsageError("The search over text takes two backends and a fast tokenizer.")
        self.model = testbed.model
        super().__init__(testbed, self._call(example))
        self._guide: Any = private_copy(self.model.module, torch.float32).requires_grad_(False)
        if self._guide.training:
            raise CannotRun("the model is in training mode, and so random from run to run: call model.eval().")
        self.words = vocabulary.whole_words(text.tokenizer)
        """Each token that is a word by itself, and its spelling."""
        self.word_tokens = torch.tensor(list(self.words), dtype=torch.long)
        self.word_vectors = self.embed(self.word_tokens).cpu()
        self.twins = vocabulary.twins(text.tokenizer, self.embed(torch.arange(len(text.tokenizer))).cpu())
        self._prefix: tuple[list[int], Any] = ([], None)

    def embed(self, tokens: Tensor) -> Tensor:
        vectors: Tensor = self._guide.get_input_embeddings()(tokens.to(self.model.device))
        return vectors

    def _call(self, prompt: Prompt) -> Call:
        return one_batch(self.model, [replace(prompt, answer=None)]).call

    def scores(self, prompt: Prompt) -> Tensor:
        """Every backend's scores for a string, as it tokenises: (backends, classes or vocabulary)."""
        call = self._call(prompt)
        scores = torch.stack([self.output(index, call)[0].flatten().double() for index in range(len(self.sides))])
        self.differed |= bool((scores != scores[0]).any())
        return scores

    def answers(self, prompt: Prompt, scores: Tensor) -> list[int | str]:
        if options := self.text.choice_tokens(prompt):
            return [prompt.choices[each] for each in scores[:, options].argmax(1).tolist()]
        best: list[int] = scores.argmax(1).tolist()
        return [self.text.tokenizer.decode([each]) if self.text.kind == "causal" else each for each in best]

    def confirm(self, index: int, original: Prompt, text: str, change: int, passes: int) -> Chimera | None:
        """Tokenise the string afresh and run it twice on every backend."""
        prompt = replace(original, text=text)
        runs = [self.scores(prompt) for _ in range(2)]
        first, second = (self.answers(prompt, each) for each in runs)
        if first != second or len(set(first)) < len(first) or any(each.isnan().any() for each in runs):
            return None
        return Chimera(index, prompt.name, text, original, dict(zip(self.labels, first, strict=True)), change, passes)

    def _last(self, **inputs: Any) -> Tensor:
        causal = self.text.kind == "causal"
        keep = {"logits_to_keep": 1} if causal and "logits_to_keep" in self.text.parameters else {}
        if self.text.start is not None:
            rows = len(next(iter(inputs.values())))
            inputs["decoder_input_ids"] = torch.full((rows, 1), self.text.start, device=self.model.device)
        with ambient.uncompiled():
            logits: Tensor = self._guide(**inputs, **keep).logits
        return (logits[:, -1] if causal else logits).cpu()

    def slopes(self, tokens: list[int], pair: Sequence[int]) -> tuple[float, Tensor]:
        """The margin between two classes, and its gradient by each token's embedding."""
        with torch.enable_grad():
            vectors = self.embed(torch.tensor([tokens])).requires_grad_()
            scores = self._last(inputs_embeds=vectors)[0]
            margin = scores[pair[0]] - scores[pair[1]]
            return float(margin.detach()), torch.autograd.grad(margin, vectors)[0][0].cpu()

    def screen(self, candidates: Tensor, shared: int) -> Tensor:
        """Scores of equally long token rows. A causal model runs their first `shared` tokens only once."""
        candidates = candidates.to(self.model.device)
        if not self.text.continues or not shared:
            return self._last(input_ids=candidates)
        name, prefix = self.text.cache_name, candidates[0, :shared].tolist()
        if self._prefix[0] != prefix:
            with ambient.uncompiled():
                self._prefix = prefix, getattr(self._guide.base_model(candidates[:1, :shared], use_cache=True), name)
        cache = copy.deepcopy(self._prefix[1])
        cache.batch_repeat_interleave(len(candidates))
        return self._last(input_ids=candidates[:, shared:], use_cache=True, **{name: cache})
