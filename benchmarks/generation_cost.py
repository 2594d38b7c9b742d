"""Compare against the obvious check: python benchmarks/generation_cost.py MODEL PROMPTS [COUNT] [NEW_TOKENS]

The obvious check generates on both backends, prompt by prompt, and compares the texts. Both run in float32, and
both are timed after a first run on a few prompts has compiled them.
"""

import copy
import sys
import time

import torch

import samebits as sb
from samebits.inputs.prompts import read_prompts


def main(name, file, count=64, new_tokens=64):
    model, prompts, new_tokens = sb.load_model(name), read_prompts(file, int(count)), int(new_tokens)
    eager = model.module.float()
    model = sb.load_model(eager, model.text.tokenizer)
    compiled = copy.deepcopy(eager)
    compiled.forward = torch.compile(compiled.forward, dynamic=True)
    # A function is not copied, so the comparison keeps the compiled code of its first run.
    forward = compiled.forward
    served = sb.Backend.from_callable(lambda **inputs: forward(**inputs), "inductor")

    def obvious(chosen):
        for prompt in chosen:
            tokens = torch.tensor([model.text.encode(prompt)])
            settings = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": model.text.pad}
            first, second = (each.generate(tokens, **settings) for each in (eager, compiled))
            yield torch.equal(first, second)

    seconds = {}
    jobs = {
        "obvious": lambda chosen: f"{sum(obvious(chosen))} equal texts",
        "samebits": lambda chosen: sb.compare(model, chosen, ["eager", served], new_tokens=new_tokens).verdict,
    }
    for label, job in jobs.items():
        torch.compiler.reset()
        job(prompts[:4])
        with torch.compiler.set_stance("fail_on_recompile"):
            start = time.perf_counter()
            outcome = job(prompts)
            seconds[label] = time.perf_counter() - start
        print(f"{label}: {seconds[label]:.0f} s, {outcome}", flush=True)
    print(f"ratio {seconds['samebits'] / seconds['obvious']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
