"""Every text architecture of Transformers, built tiny, must get a verdict and no false fault.

    python benchmarks/architectures.py [--results FILE] [FAMILY...]

With `--results`, architectures that passed there before are not run again.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import torch
import transformers

import samebits as sb

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny_architectures import KINDS, PROMPTS, CannotBuild, build

SOUND = ("identical", "rounding")
BEYOND_ROUNDING = 1e-4
CHAOTIC = 1e-2


def generated(model, inputs, **options):
    """The first prompt's logits in `generate`, (steps, vocabulary)."""
    lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
    output = model.generate(
        **inputs, **lengths, do_sample=False, num_beams=1, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(output.logits, 1)[0]


@torch.no_grad()
def plain_bug(kind, family, side):
    """How plain `generate` contradicts itself, or None. Padding counts only on the `side` that samebits chose."""
    model, tokenizer = build(kind, family)
    pads = side == ("right" if model.config.is_encoder_decoder else "left")
    for first in range(len(PROMPTS)):
        prompts = PROMPTS[first:] + PROMPTS[:first]
        alone, batch = (
            tokenizer(texts, padding=True, padding_side=side, return_tensors="pt", return_token_type_ids=False)
            for texts in (prompts[:1], prompts)
        )
        expected, others = generated(model, alone), {"the cache": generated(model, alone, use_cache=False)}
        if pads:
            others["padding"] = generated(model, batch)
        for cause, logits in others.items():
            if (change := float((logits - expected).abs().max() / expected.abs().max())) > BEYOND_ROUNDING:
                return f"{cause} changes its logits by {change:.0%} of the largest"
    return None


def outcome(kind, family):
    """A status and its reason."""
    try:
        model, tokenizer = build(kind, family)
    except CannotBuild as error:
        return "not built", str(error)
    try:
        loaded = sb.load_model(model, tokenizer)
        result = sb.compare(loaded, PROMPTS, ["eager", "eager:batch=1"], new_tokens=3)
    except Exception as error:
        return "no verdict", f"{type(error).__name__}: {error}"
    if result.verdict == "rounding" and (largest := result.pairs[0].distances.max_absolute) > CHAOTIC:
        return "no verdict", f"its random weights amplify rounding to {largest:.2g}, which could hide a fault"
    if result.verdict in SOUND:
        return result.verdict, ""
    if result.verdict != "fault":
        return "no verdict", next((side.doubt for side in result.sides if side.doubt), result.verdict)
    # Only a fault that teacher forcing does not have can be the doing of `generate`'s cached steps.
    decoding = kind != "classifier" and all("token-by-token" in fault.message for fault in result.faults)
    bug = decoding and plain_bug(kind, family, loaded.text.feeding.side)
    return ("real fault", f"in plain Transformers, {bug}") if bug else ("false fault", result.faults[0].message)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    passed = True
    print(f"Transformers {transformers.__version__}")
    for kind, (_, families) in KINDS.items():
        statuses = []
        for family in (family for family in families if family in (arguments.families or families)):
            name = f"{kind} {family}"
            if name not in results or results[name][0] not in SOUND:
                results[name] = outcome(kind, family)
                if arguments.results:
                    arguments.results.write_text(json.dumps(results, indent=1))
            status, reason = results[name]
            statuses.append(status)
            if status not in SOUND:
                print(f"  {name}: {status}: {reason}", flush=True)
        running = len(statuses) - statuses.count("not built")
        real, false = statuses.count("real fault"), statuses.count("false fault")
        judged = running - false - statuses.count("no verdict")
        print(
            f"{kind}: {len(statuses)} architectures, {running} run in plain Transformers, {judged} get a verdict, "
            f"{real} real faults, {false} false faults",
            flush=True,
        )
        passed &= not false and judged >= 0.95 * running
    return not passed


if __name__ == "__main__":
    sys.exit(main())
