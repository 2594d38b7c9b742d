"""Which of Transformers' auto classes loads a checkpoint."""

from dataclasses import dataclass
from typing import Any

from samebits.errors import UsageError
from samebits.models.hub import hub_library


@dataclass(frozen=True)
class Head:
    auto_class: str
    mapping: str
    """The table in Transformers' `modeling_auto` that lists the architectures which have this head."""
    adapter_task: str | None = None
    """PEFT's `task_type` for it."""
    encoder_decoder: bool | None = None
    """Whether the model must have both halves, or must not. None takes either."""
    model_types: tuple[str, ...] = ()
    """The only ones that samebits can drive, if it cannot drive them all."""

    @property
    def is_bare(self) -> bool:
        """Whether it gives hidden states, and leaves out any head that the checkpoint has."""
        return self.auto_class in ("AutoModel", "AutoModelForTextEncoding")

    def suits(self, config: Any) -> bool:
        has_halves = self.encoder_decoder in (None, bool(config.is_encoder_decoder))
        return has_halves and (not self.model_types or config.model_type in self.model_types)

    def lists(self, architecture: str) -> bool:
        table = getattr(hub_library("transformers.models.auto.modeling_auto", "hf"), self.mapping)
        groups = ([names] if isinstance(names, str) else names for names in table.values())
        return any(name.lower() == architecture.lower() for names in groups for name in names)


BARE = Head("AutoModel", "MODEL_MAPPING_NAMES", "FEATURE_EXTRACTION", encoder_decoder=False)
HEADS = (
    Head("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
    Head("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES", "SEQ_CLS"),
    Head("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES", "TOKEN_CLS"),
    Head("AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES", "QUESTION_ANS"),
    Head("AutoModelForObjectDetection", "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES"),
    Head("AutoModelForSemanticSegmentation", "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES"),
    Head("AutoModelForCTC", "MODEL_FOR_CTC_MAPPING_NAMES"),
    Head("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES", model_types=("whisper",)),
    Head("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES", "SEQ_2_SEQ_LM"),
    Head("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "CAUSAL_LM", encoder_decoder=False),
    Head("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", "CAUSAL_LM", False),
    BARE,
    Head("AutoModel", "MODEL_FOR_MASKED_LM_MAPPING_NAMES", encoder_decoder=False),
    Head("AutoModelForTextEncoding", "MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES"),
)
"""The first that lists a checkpoint's architecture loads it."""


def head_for(config: Any, adapter: dict[str, Any], embeds: bool = False) -> Head:
    """The checkpoint's own head, unless an `adapter`'s settings name another, or it `embeds` sentences without one."""
    adapter_task = adapter.get("task_type")
    suitable = [head for head in HEADS if head.suits(config)]
    trained_as = None if adapter_task else (adapter.get("auto_mapping") or {}).get("base_model_class")
    architecture = trained_as or (config.architectures or [None])[0]
    own = [head for head in suitable if head.lists(architecture)] if architecture else []
    candidates = [*own, *suitable]
    if embeds:
        candidates = [head for head in candidates if head.is_bare]
    elif adapter_task and not (own and own[0].adapter_task is None and not own[0].is_bare):
        # PEFT has no task type for pictures or speech, so such a model keeps its head whatever the adapter declares.
        candidates = [head for head in candidates if head.adapter_task == adapter_task]
    elif architecture:
        candidates = own
    else:
        candidates = [BARE] if BARE in suitable else []
    if not candidates:
        wanted = f"{architecture or config.model_type}{f' with a {adapter_task} adapter' if adapter_task else ''}"
        raise UsageError(f"samebits has no recipe for {wanted}: build it in a function, and name file.py:function.")
    return candidates[0]
