"""The files of an untrusted Hugging Face model, and the only way in which a library gets to read them.

A library sees a temporary folder with vetted settings, vocabularies and safetensors, while the Hub is switched off.
So a setting that `vetting.py` does not know still finds no pickle, no Python file and no repository to load.
"""

import glob
import json
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits import ambient
from samebits.errors import UsageError, brief
from samebits.models.hub import hub_library
from samebits.models.quantised_settings import check_stored_tensors, require_library
from samebits.models.vetting import require_inside, require_safetensors, vetted

ADAPTER_SETTINGS = "adapter_config.json"
_SETTINGS = ("*config.json", "special_tokens_map.json", "chat_template.json")
_VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "added_tokens.json", "normalizer.json", "emoji.json", "byte_maps.json"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes", "*.model", "*.spm", "*.tokenizer"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_LISTS = ("*.safetensors.index.json", "modules.json", "config_sentence_transformers.json")
_HUB_SWITCH = threading.RLock()
"""The Hub client's offline switch is one for the whole process."""


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    client = hub_library("huggingface_hub", "hf")
    with _HUB_SWITCH:
        return Path(client.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))


@dataclass(frozen=True)
class Snapshot:
    """A folder, or one commit of a Hub repository. Weights are downloaded only when they are asked for."""

    name: str
    folder: Path
    commit: str | None = None

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> "Snapshot":
        if not Path(name).is_dir():
            folder = _download(name, revision, (*_SETTINGS, *_VOCABULARIES, *_LISTS))
            return cls(name, folder, folder.name)
        if revision not in (None, "main", Path(name).resolve().name):
            raise UsageError(
                f"The adapter pins revision {revision!r} of {name}, and a folder has no revisions: "
                f"name the base model's repository in {ADAPTER_SETTINGS}, or remove the revision."
            )
        return cls(name, Path(name).resolve())

    def has(self, file: str) -> bool:
        return (self.folder / require_inside(file, self.name)).is_file()

    def read(self, file: str) -> Any:
        """A JSON file as its author wrote it, which is for samebits alone. An absent file is an empty object."""
        try:
            return json.loads((self.folder / file).read_bytes()) if self.has(file) else {}
        except json.JSONDecodeError as error:
            raise UsageError(f"{self.name}/{file} is not JSON ({brief(error)}): correct it.") from None

    def quantiser(self) -> str | None:
        """The method that its `quantization_config` names, if it has one."""
        config = self.read("config.json")
        parts = (part for part in (config, *config.values()) if isinstance(part, dict))
        settings = next(filter(None, (part.get("quantization_config") for part in parts)), None)
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        return str(method or "its quantization_config") if settings else None

    def fetch(self, *files: str) -> list[Path]:
        """The paths of these safetensors files, which must exist."""
        patterns = [glob.escape(require_safetensors(file, self.name)) for file in files]
        if self.commit and not all(map(self.has, files)):
            _download(self.name, self.commit, patterns)
        if absent := [file for file in files if not self.has(file)]:
            raise UsageError(f"{self.name} has no {absent[0]}: save its weights as safetensors; pickles are not read.")
        return [self.folder / file for file in files]

    def weight_files(self) -> list[str]:
        """The checkpoint's one file, or its shard index and then its shards."""
        index = "model.safetensors.index.json"
        usual = index if self.has(index) and not self.has("model.safetensors") else "model.safetensors"
        first = self.read("config.json").get("transformers_weights") or usual
        if not str(first).endswith(".safetensors.index.json"):
            return [require_safetensors(first, f"transformers_weights in {self.name}/config.json")]
        shards = self.read(first).get("weight_map", {}).values()
        return [first, *sorted({require_safetensors(shard, f"{self.name}/{first}") for shard in shards})]

    @contextmanager
    def staged(self, weights: Sequence[str] = (), adapter: bool = False) -> Iterator[str]:
        """The folder for a library to read, with these `weights` in it. The Hub is off while it exists."""
        transformers = hub_library("transformers", "hf")
        # Transformers follows an adapter's settings to its base model by itself, so only PEFT may see them.
        files = [ADAPTER_SETTINGS] if adapter else [file for file in self._find(_SETTINGS) if file != ADAPTER_SETTINGS]
        settings = {file: vetted(self.read(file), f"{self.name}/{file}", transformers) for file in files}
        stored = self.fetch(*(file for file in weights if not file.endswith(".index.json")))
        if stored and (method := self.quantiser()):
            for path in stored:
                check_stored_tensors(path, self.name)
            require_library(method)
        with tempfile.TemporaryDirectory(prefix="samebits-") as stage:
            for file, content in settings.items():
                Path(stage, file).write_text(json.dumps(content))
            for file in {*weights, *self._find(_VOCABULARIES)} - settings.keys():
                Path(stage, file).parent.mkdir(parents=True, exist_ok=True)
                Path(stage, file).symlink_to(self.folder / file)
            with _HUB_SWITCH, ambient.attribute(hub_library("huggingface_hub.constants", "hf"), "HF_HUB_OFFLINE", True):
                yield stage

    def load(self, auto_class: str, weights: Sequence[str] = (), **options: Any) -> Any:
        """Load with one of Transformers' auto classes, as in `snapshot.load("AutoProcessor")`."""
        loader = getattr(hub_library("transformers", "hf"), auto_class)
        with self.staged(weights) as stage:
            try:
                loaded = loader.from_pretrained(stage, trust_remote_code=False, local_files_only=True, **options)
            except Exception as error:
                reason = brief(error).replace(stage, self.name)
                raise UsageError(f"{auto_class} cannot load {self.name} ({reason}): check its files.") from None
        if hasattr(loaded, "name_or_path"):
            loaded.name_or_path = self.name
        return loaded

    def _find(self, patterns: Sequence[str]) -> list[str]:
        found = {path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()}
        return sorted(str(path.relative_to(self.folder)) for path in found)
