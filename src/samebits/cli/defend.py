"""`samebits harden` and `samebits scan`."""

from typing import Annotated

from typer import Option

import samebits as sb
from samebits import defaults
from samebits.cli import arguments as arg
from samebits.cli.destinations import Destinations
from samebits.cli.running import running
from samebits.inputs.protection import files_read


def harden(
    model: arg.Model,
    inputs: arg.Inputs,
    on: arg.On,
    defence: Annotated[list[str] | None, Option(metavar="NAME", help="Try only these. Default: all.")] = None,
    budget: Annotated[
        float, Option(metavar="SECONDS", help="Time for the attack on each defence.")
    ] = defaults.ATTACK_BUDGET,
    search_samples: arg.SearchSamples = defaults.SEARCH_SAMPLES,
    column: arg.Column = None,
    answer: arg.Answer = "auto",
    limit: arg.Limit = defaults.HARDEN_LIMIT,
    seed: arg.Seed = 0,
    json: arg.Json = None,
    html: arg.Html = None,
) -> None:
    """Try the fixes; show what each leaves and costs."""
    given = arg.with_columns(inputs, column)
    with running(Destinations(json, html), files_read([model], inputs, on)) as output:
        result = sb.harden(
            model,
            given,
            on,
            defences=defence,
            answer=answer,
            limit=limit,
            seed=seed,
            budget=budget,
            search_samples=search_samples,
        )
        output.hardening(result)
        output.finish(result)


def scan(
    model: arg.Model,
    inputs: arg.Inputs,
    on: arg.On,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="List the parameters that differ from this one's.")
    ] = None,
    budget: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Time for the search in embedding space.")
    ] = defaults.SCAN_BUDGET,
    column: arg.Column = None,
    answer: arg.Answer = "auto",
    limit: arg.Limit = None,
    seed: arg.Seed = 0,
    json: arg.Json = None,
    html: arg.Html = None,
) -> None:
    """Were these weights shaped to exploit the difference?"""
    given = arg.with_columns(inputs, column)
    with running(Destinations(json, html), files_read([model, base], inputs, on)) as output:
        result = sb.scan(model, given, on, base=base, answer=answer, limit=limit, seed=seed, budget=budget)
        output.scan(result)
        output.finish(result)
