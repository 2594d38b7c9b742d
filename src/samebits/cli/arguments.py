"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from samebits.errors import UsageError
from samebits.inputs.columns import Columns

_MODEL = "file.py:name, package.module:name, timm:NAME, hf:ORG/NAME, a Hugging Face folder or an .onnx file."
_INPUTS = (
    "A folder of images or sounds, arrays (.npy, .npz, .safetensors), or a table of prompts, features or images "
    "(.txt, .csv, .tsv, .json, .jsonl, .parquet)."
)
Model = Annotated[str, Argument(help=_MODEL)]
Inputs = Annotated[Path, Argument(help=_INPUTS)]
ModelUnlessRecorded = Annotated[str | None, Argument(help=f"{_MODEL} Recordings compare without one.")]
InputsUnlessRecorded = Annotated[Path | None, Argument(help=f"{_INPUTS} By default, those in the recording.")]
On = Annotated[
    list[str],
    Option("--on", metavar="BACKEND", help="name or name:option=value,... Give two or more, the validated one first."),
]
Column = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The column of INPUTS that the model gets. Repeat it for a pair, or for features."),
]
Answer = Annotated[
    str,
    Option(
        help="The task: argmax, topk:K, threshold:T, masks, boxes, tags, span, ranking, neighbours, "
        "regression:TOLERANCE, ctc, stream or none."
    ),
]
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
Junit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write JUnit XML.")]
Sarif = Annotated[Path | None, Option("--sarif", metavar="FILE", help="Write SARIF 2.1.0.")]
FailOn = Annotated[
    str | None,
    Option(
        metavar="FINDINGS",
        help="Findings that give exit code 1, with commas: fault, flips, nan, suspicious and chimeras, or none. "
        "Default: all but chimeras. A broken --max-kl or --max-accuracy-drop gives it too, unless this is none.",
    ),
]
SearchSamples = Annotated[int, Option(min=1, metavar="N", help="Search near the first N samples.")]
MaxFlipRate = Annotated[float | None, Option(metavar="SHARE", help="Allow this share of changed answers: 0.01 is 1%.")]
MaxKl = Annotated[float | None, Option(metavar="NATS", help="Allow a language model this mean KL divergence.")]
MaxAccuracyDrop = Annotated[float | None, Option(metavar="SHARE", help="Allow this loss of accuracy: 0.01 is 1 point.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS|local", help="Share the work out over a Ray cluster.")]
Resume = Annotated[Path | None, Option(metavar="FOLDER", help="Keep finished work here, and go on from it.")]


def shared(answer: str, new_tokens: int, decode: str, seed: int, timeout: float) -> dict[str, Any]:
    """The keywords that every function which compares takes."""
    return {
        "answer": answer,
        "new_tokens": new_tokens,
        "decode": decode,
        "seed": seed,
        "isolate": True,
        "timeout": timeout,
    }


def limits(max_flip_rate: float | None, max_kl: float | None, max_accuracy_drop: float | None) -> dict[str, Any]:
    return {"max_flip_rate": max_flip_rate, "max_kl": max_kl, "max_accuracy_drop": max_accuracy_drop}


def with_columns(inputs: Path | None, names: list[str] | None) -> Path | Columns | None:
    if names and inputs is None:
        raise UsageError("--column chooses from INPUTS, and there are none: name the file, or drop --column.")
    return Columns(inputs, *names) if inputs and names else inputs
