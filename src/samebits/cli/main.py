"""The program. A command imports what it needs when it runs, so that `--help` does not wait for PyTorch."""

import io
import logging
import os
import sys
from pathlib import Path

import typer

import samebits as sb
from samebits.cli import arguments as arg
from samebits.cli.check import audit, compare
from samebits.cli.defend import harden, scan
from samebits.cli.destinations import Destinations
from samebits.cli.locate import locate
from samebits.cli.record import record
from samebits.cli.running import running
from samebits.cli.search import search
from samebits.cli.stopping import cleaning_up_when_stopped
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
    with running(Destinations(json, html), fail_on="fault") as output:
        from samebits.demo import IMAGES, classifier

        has_mkl = any(each.name == "mkl" and not each.missing for each in sb.list_backends())
        on = ["mkl" if has_mkl else "eager", "openblas"]
        result = sb.audit(classifier(), IMAGES, on, seed=seed, budget=15, on_verdict=output.comparison)
        output.rest_of_audit(result)
        output.finish(result)


@app.command()
def backends() -> None:
    """List what runs on this machine, and how to get the rest."""
    with running(Destinations()) as output:
        output.backends(sb.list_backends())


for command in (audit, compare, search, locate, harden, scan, record):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("samebits")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with cleaning_up_when_stopped():
            app(prog_name="samebits")
    except Exception as error:
        if os.environ.get("SAMEBITS_TRACEBACK"):
            log.exception("samebits failed")
        # Python's own exit code for an exception is 1, which would read as a finding.
        unexpected = f"The check stopped on {brief(error)}: set SAMEBITS_TRACEBACK=1 to see where."
        print(f"Error: {printable(str(error) if isinstance(error, SamebitsError) else unexpected)}", file=sys.stderr)
        sys.exit(2)
