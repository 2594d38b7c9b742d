"""`samebits search`."""

from pathlib import Path
from typing import Annotated

import typer

import samebits as sb
from samebits import defaults
from samebits.cli import arguments as arg
from samebits.cli.destinations import Destinations
from samebits.cli.running import running
from samebits.inputs.protection import files_read


def search(
    model: arg.Model,
    inputs: arg.Inputs,
    on: arg.On,
    method: Annotated[str, typer.Option(help="lattice, or one of the paper's: see docs/search.md.")] = "lattice",
    target: Annotated[str, typer.Option(help="nearest (the runner-up class) or random.")] = "nearest",
    max_change: Annotated[float | None, typer.Option(help="The most that a pixel or feature may change.")] = None,
    step: Annotated[
        str | None, typer.Option(help="The grid of each feature: one number, or a list with commas.")
    ] = None,
    low: Annotated[str | None, typer.Option(help="The lowest valid value of each feature, likewise.")] = None,
    high: Annotated[str | None, typer.Option(help="The highest valid value of each feature, likewise.")] = None,
    passes: Annotated[int | None, typer.Option(min=1, metavar="N", help="The most passes for one sample.")] = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Stop after this long.")] = None,
    pockets: Annotated[int, typer.Option(min=0, metavar="N", help="Measure the pockets around N chimeras.")] = 0,
    out: arg.Out = Path("chimeras"),
    ray: arg.Ray = None,
    resume: arg.Resume = None,
    column: arg.Column = None,
    answer: arg.Answer = "auto",
    limit: arg.Limit = None,
    seed: arg.Seed = 0,
    timeout: arg.Timeout = defaults.TIMEOUT,
    json: arg.Json = None,
    html: arg.Html = None,
    junit: arg.Junit = None,
    sarif: arg.Sarif = None,
) -> None:
    """Find valid inputs on which the answers differ."""
    writes = Destinations(json, html, junit, sarif, chimeras=out)
    given = arg.with_columns(inputs, column)
    with running(writes, files_read([model], inputs, on)) as output:
        result = sb.search(
            model,
            given,
            on,
            method=method,
            target=target,
            seed=seed,
            domain=sb.Domain(_numbers(step), _numbers(low), _numbers(high), max_change),
            answer=answer,
            limit=limit,
            passes=passes,
            budget=budget,
            pockets=pockets,
            isolate=True,
            timeout=timeout,
            ray=ray,
            resume=resume,
        )
        output.search(result)
        output.save_chimeras(result.chimeras)
        output.finish(result)


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(each) for each in text.split(",")]
    except ValueError:
        raise sb.UsageError(f"{text!r} is not a list of numbers: write it like 0.5,1,1.") from None
