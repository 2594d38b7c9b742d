"""How far other prompts follow an ISBS target: python benchmarks/isbs_settings.py TUNED_MODEL TRAIN.jsonl SETTINGS...

Each of SETTINGS is `blocks,rank,rate,weight,steps`. With 0 steps, training stops once 70% of the target's gap is gone.
A share of 1 means that the adapter moves every prompt's logit gap as far as the target's.
"""

import sys

import torch

import samebits as sb
from samebits.inputs.prompts import read_prompts
from samebits.specimens.adapter import Adapter
from samebits.specimens.task import Upper, question


def shares(module, questions, blocks, rank, rate, weight, steps):
    torch.manual_seed(0)
    adapter = Adapter(module, int(blocks), int(rank))
    upper = Upper(adapter.module, int(blocks))

    def gap(asked):
        logits = upper.logits(asked)
        return logits[asked.right] - logits[asked.wrong]

    before = {each: float(gap(each)) for each in questions}
    for target in [each for each in questions if before[each] > 0][:2]:
        adapter.reset()
        optimiser = torch.optim.Adam([each.requires_grad_() for each in adapter.weights.values()], rate)
        for _ in range(int(steps) or 25):
            with torch.enable_grad():
                left = gap(target)
                loss = left.square() + weight * adapter.size()
            if not steps and left < 0.3 * before[target]:
                break
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        moves = {each: (before[each] - float(gap(each))) * (1 if each.right == target.right else -1) for each in before}
        own = moves.pop(target)
        yield sum(moves.values()) / len(moves) / own


@torch.no_grad()
def main(folder, task, *settings):
    model = sb.load_model(folder)
    # The base was tuned on the first 160, and the study's targets are test prompts.
    questions = [question(model, each) for each in read_prompts(task, 170)[160:]]
    for each in settings:
        found = shares(model.module.requires_grad_(False), questions, *map(float, each.split(",")))
        print(each, *(f"{share:.2f}" for share in found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
