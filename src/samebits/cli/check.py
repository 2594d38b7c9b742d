"""`samebits audit` and `samebits compare`."""

from pathlib import Path
from typing import Annotated

import typer

import samebits as sb
from samebits import defaults
from samebits.cli import arguments as arg
from samebits.cli.destinations import Destinations
from samebits.cli.running import running
from samebits.inputs.protection import files_read


def audit(
    model: arg.Model,
    inputs: arg.Inputs,
    on: arg.On,
    budget: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Time to spend after the verdict.")
    ] = defaults.BUDGET,
    search_samples: arg.SearchSamples = defaults.SEARCH_SAMPLES,
    fail_on: arg.FailOn = None,
    max_flip_rate: arg.MaxFlipRate = None,
    max_kl: arg.MaxKl = None,
    max_accuracy_drop: arg.MaxAccuracyDrop = None,
    out: arg.Out = Path("chimeras"),
    new_tokens: arg.NewTokens = defaults.NEW_TOKENS,
    decode: arg.Decode = str(defaults.DECODE),
    sweep: arg.Sweep = False,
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
    """Compare, locate, scan, search and advise, in one report."""
    shared = arg.shared(answer, new_tokens, decode, seed, timeout)
    writes = Destinations(json, html, junit, sarif, chimeras=out)
    given = arg.with_columns(inputs, column)
    with running(writes, files_read([model], inputs, on), fail_on) as output:
        loaded = _loaded_once(model, sweep)
        result = sb.audit(
            loaded,
            given,
            on,
            limit=limit,
            budget=budget,
            search_samples=search_samples,
            on_verdict=output.comparison,
            **arg.limits(max_flip_rate, max_kl, max_accuracy_drop),
            **shared,
        )
        output.rest_of_audit(result)
        output.save_chimeras(result.chimeras)
        output.finish(result, sb.sweep(loaded, given, on, limit=limit, **shared) if sweep else None)


def compare(
    on: arg.On,
    model: arg.ModelUnlessRecorded = None,
    inputs: arg.InputsUnlessRecorded = None,
    fail_on: arg.FailOn = None,
    max_flip_rate: arg.MaxFlipRate = None,
    max_kl: arg.MaxKl = None,
    max_accuracy_drop: arg.MaxAccuracyDrop = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="FOLDER", help="Save probes that split.")] = None,
    ray: arg.Ray = None,
    resume: arg.Resume = None,
    new_tokens: arg.NewTokens = defaults.NEW_TOKENS,
    decode: arg.Decode = str(defaults.DECODE),
    sweep: arg.Sweep = False,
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
    """Do the outputs agree, and if not, is it rounding?"""
    if sweep and not (model and inputs):
        raise sb.UsageError("A sweep runs the model: name MODEL and INPUTS.")
    shared = arg.shared(answer, new_tokens, decode, seed, timeout)
    writes = Destinations(json, html, junit, sarif, chimeras=out)
    given = arg.with_columns(inputs, column)
    with running(writes, files_read([model], inputs, on), fail_on) as output:
        limits = arg.limits(max_flip_rate, max_kl, max_accuracy_drop)
        loaded = model and _loaded_once(model, sweep)
        result = sb.compare(loaded, given, on, limit=limit, ray=ray, resume=resume, **limits, **shared)
        output.comparison(result)
        output.save_chimeras(result.chimeras)
        output.finish(result, sb.sweep(loaded, given, on, limit=limit, **shared) if loaded and sweep else None)


def _loaded_once(model: str, sweep: bool) -> "sb.Model | str":
    """Without a sweep the check loads it, so that its child processes start meanwhile."""
    return sb.load_model(model) if sweep else model
