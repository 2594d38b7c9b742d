"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str, Argument(help="file.py:name, package.module:name, timm:NAME, hf:ORG/NAME or a Hugging Face folder.")
]
Inputs = Annotated[
    Path,
    Argument(
        help="A folder of images, a .npy, .npz, .safetensors or .parquet file, or prompts as .txt, .jsonl or .csv."
    ),
]
On = Annotated[
    list[str],
    Option("--on", metavar="BACKEND", help="name or name:option=value,... Give two or more, the validated one first."),
]
Answer = Annotated[str, Option(help="argmax, topk:K, threshold:T, neighbours or none.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use the first N samples.")]
Seed = Annotated[int, Option(min=0, max=2**32, metavar="N", help="Fixes every random choice.")]
Timeout = Annotated[
    float, Option(min=0.1, max=86_400, metavar="SECONDS", help="A backend that takes longer over one batch has hung.")
]
NewTokens = Annotated[int, Option(min=1, metavar="N", help="Tokens that a language model writes for each prompt.")]
Decode = Annotated[str, Option(metavar="N|all", help="Prompts that every backend also decodes token by token.")]
Sweep = Annotated[bool, Option("--sweep", help="Also try serving conditions one at a time, and rank them.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the result as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Write a self-contained report.")]
Out = Annotated[Path, Option("--out", "-o", metavar="FOLDER", help="Where to save chimeras.")]
