"""Hugging Face models and PEFT adapters, from the Hub or a folder. No pickle is read and no remote code runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samebits.errors import UsageError, printable
from samebits.models.adapters import base_of, load_adapted
from samebits.models.copying import Wrapper, unwrapped
from samebits.models.heads import Head, head_for
from samebits.models.hub import class_names, with_image_processor
from samebits.models.model import Model
from samebits.models.pooling import SentenceEmbedding
from samebits.models.pretrained import load_whole
from samebits.models.quantised_parts import not_a_model
from samebits.models.sentence_embedding import read_sentence_embedding
from samebits.models.snapshot import ADAPTER_SETTINGS, Snapshot
from samebits.models.speech import with_ctc_head, with_decoder
from samebits.models.text import Text, classifier_task, head_task

_MERGED = "@merged"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CTC = "AutoModelForCTC"
_WITH_NO_OBJECT_CLASS = ("detr", "table-transformer", "yolos")
"""The detectors that take a softmax over their classes and one more. The others score each class by itself."""


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A loaded module, with the places that its preprocessing comes from."""

    module: Any
    head: Head
    snapshots: tuple[Snapshot, ...]
    """An adapter's comes before its base model's."""
    embedding: SentenceEmbedding | None

    def holding(self, *files: str) -> Snapshot | None:
        """The first snapshot that has one of these files."""
        return next((snapshot for snapshot in self.snapshots if any(map(snapshot.has, files))), None)

    def preprocessor(self, auto_class: str) -> Any:
        """Its `AutoTokenizer`, `AutoImageProcessor`, `AutoFeatureExtractor` or `AutoProcessor`."""
        files = _TOKENIZER_FILES if auto_class == "AutoTokenizer" else _PROCESSOR_FILES
        return (self.holding(*files) or self.snapshots[-1]).load(auto_class)


def is_folder(spec: str) -> bool:
    return any(Path(spec.removesuffix(_MERGED), name).is_file() for name in ("config.json", ADAPTER_SETTINGS))


def is_checkpoint(spec: str) -> bool:
    return spec.startswith("hf:") or is_folder(spec)


def load_pretrained(spec: str, served: bool = False) -> Pretrained:
    """`hf:NAME` or a folder. An adapter brings its base model, and is merged into it if `@merged` follows.

    Only one that is `served`, and so is not the reference, may be quantised.
    """
    named = Snapshot.of(spec.removeprefix("hf:").removesuffix(_MERGED))
    is_adapter, merge = named.has(ADAPTER_SETTINGS), spec.endswith(_MERGED)
    if merge and not is_adapter:
        raise UsageError(f"{named.name} is not an adapter: drop {_MERGED}.")
    base = base_of(named) if is_adapter else named
    if (quantiser := base.quantiser()) and not served:
        raise not_a_model(base.name, printable(quantiser), f"python:call={spec}")
    config = base.load("AutoConfig")
    adapter = named.read(ADAPTER_SETTINGS)
    embedding = None
    if adapter.get("task_type") in (None, "FEATURE_EXTRACTION"):
        embedding = read_sentence_embedding(named) or (read_sentence_embedding(base) if is_adapter else None)
    head = head_for(config, adapter, embeds=embedding is not None)
    module = load_adapted(named, base, head, config, merge) if is_adapter else load_whole(base, head, config)
    return Pretrained(module.eval(), head, (named, base), embedding)


def load_hf(spec: str, served: bool = False) -> Model:
    loaded = load_pretrained(spec, served)
    module, head = loaded.module, loaded.head.auto_class
    tokenizer = loaded.preprocessor("AutoTokenizer") if loaded.holding(*_TOKENIZER_FILES) and head != _CTC else None
    if head == "AutoModelForSpeechSeq2Seq":
        return with_decoder(module, loaded.preprocessor("AutoFeatureExtractor"), tokenizer, spec)
    if head == _CTC:
        return with_ctc_head(module, loaded.preprocessor("AutoFeatureExtractor"), spec)
    task = _image_task(head, module.config)
    if task or (module.main_input_name == "pixel_values" and loaded.holding(*_PROCESSOR_FILES)):
        model = with_image_processor(module, loaded.preprocessor("AutoImageProcessor"), spec)
        return replace(model, answer=task or "neighbours", classes=class_names(module.config) if task else ())
    model = Model(module, spec, spec)
    return model if tokenizer is None else with_tokenizer(model, tokenizer, loaded.embedding)


def _image_task(head: str, config: Any) -> str | None:
    if head == "AutoModelForObjectDetection":
        return "boxes" if config.model_type in _WITH_NO_OBJECT_CLASS else "boxes:sigmoid"
    if head == "AutoModelForImageClassification":
        return classifier_task(config)
    return "masks" if head == "AutoModelForSemanticSegmentation" else None


def with_tokenizer(model: Model, tokenizer: Any, embedding: SentenceEmbedding | None = None) -> Model:
    module: Any = unwrapped(model.module)
    module = module.get_base_model() if hasattr(module, "get_base_model") else module
    if not hasattr(module, "config"):
        raise UsageError(f"{model.name} is not a Hugging Face model: give it token tensors, without a tokenizer.")
    text = Text.of(module, tokenizer, model.text.embedding if model.text else embedding, model.name)
    task = "tokens" if text.kind == "causal" else head_task(module) or "neighbours"
    served = model.module if isinstance(model.module, Wrapper) else module
    classes = class_names(module.config) if task == "argmax" else ()
    return replace(model, module=served, text=text, answer=task, classes=classes, caveat=text.caveat)
