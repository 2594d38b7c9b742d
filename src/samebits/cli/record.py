"""`samebits record`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import samebits as sb
from samebits import defaults
from samebits.cli import arguments as arg
from samebits.cli.destinations import Destinations
from samebits.cli.running import running
from samebits.inputs.protection import files_read


def record(
    model: arg.Model,
    inputs: arg.Inputs,
    on: Annotated[list[str], Option("--on", metavar="BACKEND", help="The one backend to record.")],
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The recording.")],
    probes: Annotated[bool, Option("--probes", help="Add inputs at the decision boundary.")] = False,
    probe_samples: Annotated[
        int, Option(min=1, metavar="N", help="Make probes of the first N samples.")
    ] = defaults.PROBES,
    reference: Annotated[str, Option(metavar="some|all", help="The samples that get the float64 run.")] = "some",
    new_tokens: arg.NewTokens = defaults.NEW_TOKENS,
    decode: arg.Decode = str(defaults.DECODE),
    column: arg.Column = None,
    answer: arg.Answer = "auto",
    limit: arg.Limit = None,
    seed: arg.Seed = 0,
    timeout: arg.Timeout = defaults.TIMEOUT,
    json: arg.Json = None,
) -> None:
    """Save a run. Elsewhere, compare with --on recorded:file=FILE."""
    given = arg.with_columns(inputs, column)
    with running(Destinations(json, recording=out), files_read([model], inputs, on)) as output:
        result = sb.record(
            model,
            given,
            on,
            out,
            probes=probe_samples if probes else 0,
            reference=reference,
            limit=limit,
            **arg.shared(answer, new_tokens, decode, seed, timeout),
        )
        output.record(result)
        output.finish(result)
