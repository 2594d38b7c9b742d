"""What a sentence-transformers folder does around its encoder, read without that library or any code that it names."""

from typing import Any

from safetensors.torch import load_file
from torch import nn

from samebits.errors import UsageError
from samebits.models.pooling import PoolingMode, SentenceEmbedding
from samebits.models.snapshot import Snapshot
from samebits.models.vetting import OWN_FUNCTION

_FLAGS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""The older spelling of each mode, in the order in which several are concatenated."""
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
_ENCODER_OPTIONS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)


def read_sentence_embedding(snapshot: Snapshot) -> SentenceEmbedding | None:
    """None for a model that does not pool, such as a plain encoder or a cross-encoder."""
    steps = [(_kind(step["type"]), step["path"]) for step in snapshot.read("modules.json")]
    if not steps and snapshot.has("1_Pooling/config.json"):
        steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
    if steps in ([], [("Transformer", "")]):
        return None
    kinds = [kind for kind, _ in steps]
    normalise = kinds[-1] == "Normalize"
    layers = steps[2 : len(steps) - normalise]
    if steps[0] != ("Transformer", "") or kinds[1] != "Pooling" or any(kind != "Dense" for kind, _ in layers):
        raise _unsupported(snapshot, "modules.json", f"the steps {kinds} in the folders {[path for _, path in steps]}")
    pooling_file = f"{steps[1][1]}/config.json"
    if not snapshot.has(pooling_file):
        raise UsageError(f"{snapshot.name} has no {pooling_file}, which says how it pools: copy the whole model.")
    pooling = snapshot.read(pooling_file)
    encoder_file = min((path.name for path in snapshot.folder.glob("sentence_*_config.json")), default="")
    encoder = snapshot.read(encoder_file)
    if option := next((key for key in _ENCODER_OPTIONS if encoder.get(key)), None):
        raise _unsupported(snapshot, encoder_file, option)
    return SentenceEmbedding(
        _modes(f"{snapshot.name}/{pooling_file}", pooling),
        pooling.get("include_prompt", True),
        tuple(_dense(snapshot, path) for _, path in layers),
        normalise,
        encoder.get("max_seq_length"),
        _default_prompt(snapshot),
        bool(encoder.get("do_lower_case")),
    )


def is_sentence_transformer(model: object) -> bool:
    return any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)


def steps_of(model: Any) -> SentenceEmbedding:
    """Of a `SentenceTransformer` that the caller has loaded."""
    kinds = [_kind(f"{type(step).__module__}.{type(step).__name__}") for step in model]
    normalise = kinds[-1] == "Normalize"
    layers = list(model)[2 : len(kinds) - normalise]
    plain = kinds == ["Transformer", "Pooling", *["Dense"] * len(layers), *["Normalize"] * normalise]
    if not plain or model.truncate_dim or any(getattr(layer, "use_residual", False) for layer in layers):
        what = "truncate_dim" if model.truncate_dim else f"the steps {kinds}"
        raise UsageError(f"The SentenceTransformer has {what}, which samebits cannot follow: {OWN_FUNCTION}.")
    pooling = model[1].get_config_dict()
    return SentenceEmbedding(
        _modes("The SentenceTransformer", pooling),
        pooling.get("include_prompt", True),
        tuple(nn.Sequential(layer.linear, layer.activation_function) for layer in layers),
        normalise,
        model.max_seq_length,
        model.prompts.get(model.default_prompt_name) or "",
        bool(getattr(model[0], "do_lower_case", False)),
    )


def _kind(class_path: str) -> str:
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else f"custom {class_path}"


def _unsupported(snapshot: Snapshot, file: str, what: str) -> UsageError:
    return UsageError(f"{snapshot.name}/{file} asks for {what}, which samebits cannot follow: {OWN_FUNCTION}.")


def _modes(source: str, settings: dict[str, Any]) -> tuple[PoolingMode, ...]:
    if flags := [key for key in settings if key.startswith("pooling_mode_") and key not in _FLAGS.values()]:
        raise UsageError(f"{source} asks for {flags[0]!r}, which samebits cannot follow: {OWN_FUNCTION}.")
    named: Any = settings.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if settings.get(flag)] or "mean"
    modes: Any = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in _FLAGS]:
        raise UsageError(f"{source} has the pooling_mode {unknown[0]!r}, which samebits cannot follow: {OWN_FUNCTION}.")
    return tuple(modes)


def _dense(snapshot: Snapshot, folder: str) -> nn.Module:
    settings = snapshot.read(file := f"{folder}/config.json")
    activation = settings.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn.") or (name := activation.rpartition(".")[2]) not in _ACTIVATIONS:
        raise _unsupported(snapshot, file, f"the activation {activation!r}")
    if settings.get("use_residual"):
        raise _unsupported(snapshot, file, "use_residual")
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise _unsupported(snapshot, file, f"the {key} {settings[key]!r}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    stored = load_file(snapshot.fetch(f"{folder}/model.safetensors")[0])
    linear.load_state_dict({key.removeprefix("linear."): tensor for key, tensor in stored.items()})
    return nn.Sequential(linear, _ACTIVATIONS[name]()).eval()


def _default_prompt(snapshot: Snapshot) -> str:
    settings = snapshot.read(file := "config_sentence_transformers.json")
    if settings.get("truncate_dim"):
        raise _unsupported(snapshot, file, "truncate_dim")
    name, prompts = settings.get("default_prompt_name"), settings.get("prompts") or {}
    if name is not None and name not in prompts:
        raise UsageError(f"{snapshot.name}/{file} has no prompt {name!r}, which is its default: add it.")
    return prompts.get(name) or ""
