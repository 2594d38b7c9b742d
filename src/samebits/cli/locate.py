"""`samebits locate`."""

from pathlib import Path
from typing import Annotated

import typer

import samebits as sb
from samebits import defaults
from samebits.cli import arguments as arg
from samebits.cli.destinations import Destinations
from samebits.cli.running import running
from samebits.inputs.protection import files_read


def locate(
    model: arg.Model,
    inputs: arg.Inputs,
    on: arg.On,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a stand-alone program that shows the fault.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Time to spend after the verdict.")
    ] = None,
    max_flip_rate: arg.MaxFlipRate = None,
    max_kl: arg.MaxKl = None,
    max_accuracy_drop: arg.MaxAccuracyDrop = None,
    keep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep this many layers of a quantised model in float.")
    ] = None,
    new_tokens: arg.NewTokens = defaults.NEW_TOKENS,
    decode: arg.Decode = str(defaults.DECODE),
    column: arg.Column = None,
    answer: arg.Answer = "auto",
    limit: arg.Limit = None,
    seed: arg.Seed = 0,
    timeout: arg.Timeout = defaults.TIMEOUT,
    json: arg.Json = None,
    html: arg.Html = None,
) -> None:
    """Which layer, operator or compiler pass is the cause?"""
    shared = arg.shared(answer, new_tokens, decode, seed, timeout) | arg.limits(
        max_flip_rate, max_kl, max_accuracy_drop
    )
    given = arg.with_columns(inputs, column)
    with running(Destinations(json, html, script=script), files_read([model], inputs, on)) as output:
        result = sb.locate(
            model, given, on, limit=limit, keep=keep, budget=budget, on_verdict=output.comparison, **shared
        )
        output.location(result)
        output.skipped(result.skipped)
        output.save_script(result)
        output.finish(result)
