"""Save chimeras as files that split the backends again when samebits loads them."""

import hashlib
import io
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from samebits.chimeras.results import Chimera
from samebits.files import write_atomically
from samebits.inputs.pictures import chimera_png, is_picture
from samebits.inputs.prompt_fields import CHIMERA_KEY
from samebits.inputs.prompts import Prompt


def save_chimeras(chimeras: Iterable[Chimera], folder: Path | str) -> list[Path]:
    """PNG for 8-bit images, .jsonl for prompts, else .npy with one sample. A digest in the name keeps others safe."""
    files = []
    for chimera in chimeras:
        if isinstance(prompt := chimera.original, Prompt):
            changed = replace(prompt, text=chimera.input)
            row: dict[str, object] = (
                {"prompt": changed.text} if prompt.before is None else {"messages": changed.messages}
            )
            row |= {} if prompt.pair is None else {"text_pair": prompt.pair}
            extras = {"choices": prompt.choices or None, "answer": prompt.answer, CHIMERA_KEY: True}
            content, suffix = json.dumps({**row, **extras}).encode() + b"\n", "jsonl"
        elif is_picture(chimera.input):
            content, suffix = chimera_png(chimera.input), "png"
        else:
            values = chimera.input.float() if chimera.input.dtype == torch.bfloat16 else chimera.input
            np.save(buffer := io.BytesIO(), values[None].numpy())
            content, suffix = buffer.getvalue(), "npy"
        stem = re.sub(r"[^\w-]+", "_", Path(chimera.name).stem, flags=re.ASCII)[:60]
        files.append(Path(folder, f"{chimera.index:05}-{stem}-{hashlib.sha256(content).hexdigest()[:8]}.{suffix}"))
        write_atomically(files[-1], content)
    return files
