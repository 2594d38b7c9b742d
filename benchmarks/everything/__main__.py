"""Time every feature through every interface: python benchmarks/everything IMAGES PROMPTS SOUNDS RESULTS.jsonl

Each model gets its own process. Figures that RESULTS.jsonl holds already are kept, so a run can be resumed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jobs
from subjects import SUBJECTS


def stored(file):
    rows = map(json.loads, file.read_text().splitlines() if file.exists() else ())
    return {(row["model"], row["job"]): row for row in rows}


def measure(name, options):
    done = {key for key, row in stored(options.results).items() if "failed" not in row}
    left = [job for job in options.jobs if (name, job) not in done]
    subject = SUBJECTS[name]
    with tempfile.TemporaryDirectory() as folder:
        work = left and jobs.Jobs(name, getattr(options, subject.inputs).resolve(), options.on, folder)
        for job in left:
            row = {"model": name, "job": job}
            try:
                row["small"], row["large"] = (getattr(work, job)(subject.small * times) for times in (1, 10))
            except Exception as error:
                row["failed"] = f"{type(error).__name__}: {error}"
            print(json.dumps(row), file=sys.stderr, flush=True)
            with options.results.open("a") as file:
                print(json.dumps(row), file=file)


def figure(value):
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 0.1 else f"{value:.2f}"


def times(row):
    return " / ".join(figure(ours[0] / bare[0]) for ours, bare in (row["small"], row["large"]))


def growth_and_memory(row):
    (small, _), (large, bare) = row["small"], row["large"]
    return f"{figure(large[0] / small[0])} / {figure(large[1] / bare[1])}"


def table(title, rows, options, cell):
    print(f"\n{title}\n\n| | {' | '.join(options.models)} |\n|{' --- |' * (len(options.models) + 1)}")
    for job in options.jobs:
        found = (rows.get((name, job)) for name in options.models)
        cells = ("not run" if row is None else "failed" if "failed" in row else cell(row) for row in found)
        print(f"| {job.replace('_', ': ')} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "prompts", "sounds", "results"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--on", nargs=2, default=["eager", "openblas"])
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--jobs", nargs="+", choices=jobs.NAMES, default=jobs.NAMES)
    parser.add_argument("--show", action="store_true", help="Print the tables, and measure nothing.")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return measure(options.here, options)
    for name in () if options.show else options.models:
        subprocess.run([sys.executable, *sys.argv, "--here", name], check=True)
    rows = stored(options.results)
    table("Time over the bare time: small / large", rows, options, times)
    table(
        "Time at ten times the input over the small one's / peak memory over the bare one",
        rows,
        options,
        growth_and_memory,
    )
    return any("failed" in row for row in rows.values())


sys.exit(main())
