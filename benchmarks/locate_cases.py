"""Bury each fault of a file of cases in a healthy model: python benchmarks/locate_cases.py CASES.py [NAME_PART...]

The file is that of benchmarks/cases.py. The case becomes a child of one of 20 residual blocks, drawn by its name. Its
arguments are the model's own, and its outputs are added to the stream of the blocks, so a fault reaches the end.
"""

import inspect
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import samebits as sb
from samebits.diagnosis.tapping import flat
from samebits.models.importing import import_module

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, args):
        return x + 0.1 * torch.tanh(self.linear(self.norm(x)))


class Host(Block):
    def __init__(self, guest):
        super().__init__()
        self.guest = guest

    def forward(self, x, args):
        values = torch.cat([each.flatten().float() for each in flat(self.guest(*args))])
        rows = nn.functional.pad(values, (0, -len(values) % WIDTH)).reshape(-1, WIDTH)
        return torch.cat([super().forward(x, args), rows])


class Stack(nn.Module):
    def __init__(self, guest, depth, place):
        super().__init__()
        self.blocks = nn.ModuleList(Host(guest) if each == place else Block() for each in range(depth))

    def forward(self, x, *args):
        for block in self.blocks:
            x = block(x, args)
        return x


def fails_in_a_fresh_process(script):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fault.py").write_text(script)
        done = subprocess.run([sys.executable, "-I", "fault.py"], cwd=folder, capture_output=True, text=True)
    return "samebits" not in script and "AssertionError" in done.stderr


def main(path, parts):
    module, wrong = import_module(path), 0
    for name, build in inspect.getmembers(module, inspect.isfunction):
        if name.startswith("_") or build.__module__ != module.__name__ or not any(p in name for p in parts or [""]):
            continue
        if (case := build())["expect"] != "fault":
            continue
        place, start = random.Random(name).randrange(20), time.perf_counter()
        model = Stack(case["model"], 20, place).eval()
        found = sb.locate(model, (torch.randn(2, WIDTH), *case["args"]), on=case["on"])
        seconds = time.perf_counter() - start
        traced = found.module == f"blocks.{place}.guest" and found.confirmed
        right = traced and found.script and fails_in_a_fresh_process(found.script)
        wrong += not right
        print(f"{'ok   ' if right else 'WRONG'} {name} ({seconds:.0f} s, {found.builds} builds)\n{found}\n", flush=True)
    print(f"{wrong} wrong in {Path(path).name}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
