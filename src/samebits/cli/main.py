"""The commands. Each imports what it needs when it runs, so that `--help` does not wait for PyTorch."""

import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import samebits as sb
from samebits import defaults
from samebits.cli import arguments as arg
from samebits.cli.defend import harden, scan
from samebits.cli.locate import locate
from samebits.cli.record import record
from samebits.cli.study import app as study
from samebits.errors import SamebitsError, brief, printable
from samebits.settings import read_settings

app = typer.Typer(
    help="Is the model I tested the model I serve? Exit code: 0 nothing found, 1 findings, 2 could not check.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(study, name="study")


@app.callback()
def _apply_settings(context: typer.Context) -> None:
    """[tool.samebits] gives the defaults of the checking commands."""
    command = context.invoked_subcommand
    if command not in (None, "demo", "backends", "study") and "--help" not in sys.argv:
        settings = read_settings(Path.cwd())
        if command == "record":
            settings.pop("on", None)
        if settings:
            logging.getLogger("samebits").info("From [tool.samebits]: %s", printable(str(settings)))
        context.default_map = {str(command): settings}


@app.command()
def demo(json: arg.Json = None, html: arg.Html = None, seed: arg.Seed = 0) -> None:
    """Audit a small built-in model on two linear algebra libraries, offline."""
    from samebits import demo as built_in
    from samebits.cli.output import Output

    output = Output(json, html)
    has_mkl = any(each.name == "mkl" and not each.missing for each in sb.list_backends())
    on = ["mkl" if has_mkl else "eager", "openblas"]
    result = sb.audit(built_in.classifier(), built_in.IMAGES, on, seed=seed, budget=15, on_verdict=output.comparison)
    output.rest_of_audit(result)
    output.finish(result, ["fault"])


@app.command()
def backends() -> None:
    """List what runs on this machine, and how to get the rest."""
    from samebits.reports.terminal import Terminal

    Terminal().backends(sb.list_backends())


@app.command()
def audit(
    model: arg.Model,
    inputs: arg.Inputs,
    on: arg.On,
    budget: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Time to spend after the verdict.")
    ] = defaults.BUDGET,
    search_samples: Annotated[
        int, typer.Option(min=1, metavar="N", help="Search near the first N samples.")
    ] = defaults.SEARCH_SAMPLES,
    fail_on: arg.FailOn = defaults.FAIL_ON,
    max_flip_rate: arg.MaxFlipRate = 0.0,
    out: arg.Out = Path("chimeras"),
    new_tokens: arg.NewTokens = defaults.NEW_TOKENS,
    decode: arg.Decode = str(defaults.DECODE),
    sweep: arg.Sweep = False,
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
    from samebits.cli.output import Output, parse_findings

    output = Output(json, html, out, arg.reads(model, inputs, on), junit=junit, sarif=sarif)
    failing = parse_findings(fail_on)
    shared = arg.shared(answer, new_tokens, decode, seed, timeout)
    with output.working():
        loaded = sb.load_model(model) if sweep else model
        result = sb.audit(
            loaded,
            inputs,
            on,
            limit=limit,
            max_flip_rate=max_flip_rate,
            budget=budget,
            search_samples=search_samples,
            on_verdict=output.comparison,
            **shared,
        )
        swept = sb.sweep(loaded, inputs, on, limit=limit, **shared) if sweep else None
    output.rest_of_audit(result)
    output.save(result.chimeras)
    output.finish(result, failing, swept)


@app.command()
def compare(
    on: arg.On,
    model: arg.ModelUnlessRecorded = None,
    inputs: arg.InputsUnlessRecorded = None,
    fail_on: arg.FailOn = defaults.FAIL_ON,
    max_flip_rate: arg.MaxFlipRate = 0.0,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="FOLDER", help="Save probes that split.")] = None,
    ray: arg.Ray = None,
    resume: arg.Resume = None,
    new_tokens: arg.NewTokens = defaults.NEW_TOKENS,
    decode: arg.Decode = str(defaults.DECODE),
    sweep: arg.Sweep = False,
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
    from samebits.cli.output import Output, parse_findings

    if sweep and not (model and inputs):
        raise sb.UsageError("A sweep runs the model: name MODEL and INPUTS.")
    output = Output(json, html, out, arg.reads(model, inputs, on), junit=junit, sarif=sarif)
    failing = parse_findings(fail_on)
    shared = arg.shared(answer, new_tokens, decode, seed, timeout)
    with output.working():
        loaded = sb.load_model(model) if sweep and model else None
        result = sb.compare(
            loaded or model, inputs, on, limit=limit, max_flip_rate=max_flip_rate, ray=ray, resume=resume, **shared
        )
        output.comparison(result)
        swept = sb.sweep(loaded, inputs, on, limit=limit, **shared) if loaded else None
    output.save(result.chimeras)
    output.finish(result, failing, swept)


@app.command()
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
    from samebits.cli.output import Output

    output = Output(json, html, out, arg.reads(model, inputs, on), junit=junit, sarif=sarif)
    domain = sb.Domain(_numbers(step), _numbers(low), _numbers(high), max_change)
    with output.working():
        result = sb.search(
            model,
            inputs,
            on,
            method=method,
            target=target,
            seed=seed,
            domain=domain,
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
    output.save(result.chimeras)
    output.finish(result)


app.command()(locate)
app.command()(harden)
app.command()(scan)
app.command()(record)


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(each) for each in text.split(",")]
    except ValueError:
        raise sb.UsageError(f"{text!r} is not a list of numbers: write it like 0.5,1,1.") from None


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("samebits")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="samebits")
    except Exception as error:
        if os.environ.get("SAMEBITS_TRACEBACK"):
            log.exception("samebits failed")
        # Python's own exit code for an exception is 1, which would read as a finding.
        unexpected = f"The check stopped on {brief(error)}: set SAMEBITS_TRACEBACK=1 to see where."
        print(f"Error: {printable(str(error) if isinstance(error, SamebitsError) else unexpected)}", file=sys.stderr)
        sys.exit(2)
