"""Peak memory of a comparison as the prompts grow: python benchmarks/prompt_memory.py MODEL PROMPTS [COUNT]"""

import itertools
import sys

from peak import peak_mib, reset_peak

import samebits as sb
from samebits.inputs.prompts import read_prompts


def main(name, file, count=1000):
    model, prompts = sb.load_model(name), read_prompts(file, None)
    for size in (int(count) // 10, int(count)):
        reset_peak()
        result = sb.compare(model, list(itertools.islice(itertools.cycle(prompts), size)), ["eager", "eager:batch=4"])
        print(f"{size} prompts: {result.verdict}, peak {peak_mib():.0f} MiB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
