"""Time the search for each prompt: python benchmarks/text_search.py MODEL PROMPTS COUNT SECONDS BACKEND BACKEND

The backends are opened, and compiled or exported, once and before the clock starts.
"""

import math
import sys
import time

from samebits.chimeras.open_backends import Spent
from samebits.chimeras.text_target import TextSearchTarget
from samebits.chimeras.word_search import WordSearch
from samebits.execution.starting import open_testbed
from samebits.inputs.prompts import read_prompts


def main(name, file, count, seconds, *on):
    prompts, times = read_prompts(file, int(count)), []
    with open_testbed(name, on) as testbed:
        arena = TextSearchTarget(testbed, prompts[0])
        for prompt in prompts[:3]:
            arena.scores(prompt)
        for index, prompt in enumerate(prompts):
            start = time.monotonic()
            try:
                found = WordSearch(arena, index, prompt, math.inf, start + float(seconds)).run()
            except Spent:
                found = None
            took = time.monotonic() - start
            times += [took] if found else []
            print(f"{index}: {took:.1f} s, {(found.passes, found.input[-60:]) if found else 'none'}", flush=True)
        print(f"split {len(times)} of {len(prompts)}; seconds {sorted(round(each, 1) for each in times)}")
        print(arena.fallback() or "no backend fell back")


if __name__ == "__main__":
    main(*sys.argv[1:])
