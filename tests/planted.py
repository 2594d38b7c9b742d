"""Healthy models to bury a fault in, and a compiler with faults that no release will mend."""

import torch
from torch import nn

import samebits as sb
from samebits.backends.compiled import Inductor


class Miscompiler(Inductor):
    """Dynamo's graph on eager kernels, with tan for atan, and without a sine that only a cosine reads."""

    def _compile(self, graph, examples):
        for node in graph.graph.nodes:
            if node.target is torch.atan:
                node.target = torch.tan
            elif node.target == "atan_":
                node.target = "tan_"
            elif node.target is torch.sin and [each.target for each in node.users] == [torch.cos]:
                node.target = torch.clone
        graph.recompile()
        return super()._compile(graph, examples)


MISCOMPILED = ["eager", sb.Backend("miscompiler", Miscompiler, {"compiler": "eager"})]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return x + 0.1 * self.linear(self.norm(x))


def buried(*guests, at=2, depth=4):
    blocks = [Block() for _ in range(depth)]
    return nn.Sequential(*blocks[:at], *guests, *blocks[at:]).eval()


def rows():
    return torch.randn(3, 8)
