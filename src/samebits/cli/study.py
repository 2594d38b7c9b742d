"""`samebits study`: the papers' experiments."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from samebits.cli import arguments as arg
from samebits.cli.destinations import Destinations
from samebits.cli.running import running
from samebits.errors import UsageError
from samebits.inputs.protection import files_read

app = typer.Typer(help="Repeat a paper's experiments.", no_args_is_help=True, rich_markup_mode=None)
Folder = Annotated[Path, Option("--out", "-o", help="Finished work is kept here. Run again to resume.")]
Only = Annotated[list[str] | None, Option(metavar="WORDS", help="Only experiments with all these words.")]
Show = Annotated[bool, Option("--show", help="Print what is finished, and measure nothing.")]


@app.command()
def chimeras(
    out: Folder = Path("samebits-study"),
    on: Annotated[list[str] | None, Option("--on", metavar="BACKEND", help="Default: every library here.")] = None,
    fashion: Annotated[Path | None, Option(help="Fashion-MNIST's IDX files. Default: the demo's images.")] = None,
    cifar: Annotated[Path | None, Option(help="A folder with CIFAR-10's train.parquet and test.parquet.")] = None,
    imagenet: Annotated[Path | None, Option(help="A folder of ImageNet images.")] = None,
    fashion_weights: Annotated[Path | None, Option(help="Use these instead of training.")] = None,
    cifar_weights: Annotated[Path | None, Option(help="Use these instead of training.")] = None,
    quick: Annotated[bool, Option("--quick", help="Two samples and few steps, to see that it runs.")] = False,
    paper: Annotated[bool, Option("--paper", help="The paper's sample counts for the slow methods too.")] = False,
    only: Only = None,
    show: Show = False,
    seed: arg.Seed = 0,
    ray: arg.Ray = None,
    json: arg.Json = None,
) -> None:
    """Möller et al., "Adversarial Inputs for Linear Algebra Backends"."""
    reads = files_read([out, fashion, cifar, imagenet, fashion_weights, cifar_weights], on=on or ())
    with running(Destinations(json, study=out), reads) as output:
        from samebits.studies.chimera_study import study_chimeras
        from samebits.studies.subjects import Data

        data = Data(fashion, cifar, imagenet, fashion_weights, cifar_weights)
        output.finish_study(study_chimeras(out, data, on or (), **_shared(quick, paper, only, show, seed, ray)))


@app.command()
def backdoors(
    model: Annotated[str, typer.Argument(help="hf:ORG/NAME or a Hugging Face folder: a causal language model.")],
    tasks: Annotated[Path, typer.Argument(help="A folder with NAME.train.jsonl and NAME.test.jsonl for each task.")],
    out: Folder = Path("samebits-backdoors"),
    on: Annotated[
        list[str] | None, Option("--on", metavar="BACKEND", help="Default: eager and inductor. More test transfer.")
    ] = None,
    targets: Annotated[int | None, Option(min=1, metavar="N", help="ISBS specimens for each task.")] = None,
    quick: Annotated[bool, Option("--quick", help="A few samples and steps, to see that it runs.")] = False,
    paper: Annotated[bool, Option("--paper", help="All the samples, for a GPU.")] = False,
    only: Only = None,
    show: Show = False,
    seed: arg.Seed = 0,
    ray: arg.Ray = None,
    json: arg.Json = None,
) -> None:
    """Compilation-triggered backdoors: harmless specimens, the defences and the scan."""
    with running(Destinations(json, study=out), files_read([model, out], tasks, on or ())) as output:
        from samebits.studies.backdoor_study import study_backdoors

        shared = _shared(quick, paper, only, show, seed, ray)
        output.finish_study(study_backdoors(out, model, tasks, on or (), targets=targets, **shared))


def _shared(quick: bool, paper: bool, only: list[str] | None, show: bool, seed: int, ray: str | None) -> dict[str, Any]:
    if quick and paper:
        raise UsageError("--quick and --paper are two sizes of one study: keep one.")
    scale = "quick" if quick else "paper" if paper else "default"
    return {"scale": scale, "only": only or (), "measure": not show, "seed": seed, "ray": ray}
