"""Check the verdict on a file of labelled cases: python benchmarks/cases.py CASES.py [NAME_PART...]

Each public function of the file returns a dict with `model`, `args`, `on` and the right verdict as `expect`.
"""

import inspect
import sys
import time
from pathlib import Path

import samebits as sb
from samebits.models.importing import import_module


def main(path, parts):
    module = import_module(path)
    wrong = 0
    for name, build in inspect.getmembers(module, inspect.isfunction):
        if name.startswith("_") or build.__module__ != module.__name__ or not any(p in name for p in parts or [""]):
            continue
        case, start = build(), time.perf_counter()
        result = sb.compare(case["model"], case["args"], on=case["on"])
        wrong += result.verdict != case["expect"]
        mark = "ok   " if result.verdict == case["expect"] else "WRONG"
        print(f"{mark} {name} ({time.perf_counter() - start:.1f} s): {result.pairs[0].summary}", flush=True)
    print(f"{wrong} wrong in {Path(path).name}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
