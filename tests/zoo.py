"""Healthy operators, each as a function of one (8, 64) tensor. No backend should be at fault on any."""

import torch
import torch.nn.functional as F
from torch import nn


def image(x):
    return x.reshape(2, 4, 8, 8)


def heads(x):
    return x.reshape(2, 2, 8, 16)


OPERATORS = {
    "sigmoid": lambda x: torch.sigmoid(x * 6),
    "tanh": lambda x: torch.tanh(x * 3),
    "gelu": lambda x: F.gelu(x * 3),
    "gelu_tanh": lambda x: F.gelu(x * 3, approximate="tanh"),
    "silu": lambda x: F.silu(x * 5),
    "mish": lambda x: F.mish(x * 3),
    "elu": F.elu,
    "softplus": lambda x: F.softplus(x * 4),
    "hardswish": lambda x: F.hardswish(x * 3),
    "leaky_relu": F.leaky_relu,
    "erf": torch.erf,
    "exp": lambda x: torch.exp(x * 2),
    "log": lambda x: torch.log(x.abs() + 0.5),
    "sin": lambda x: torch.sin(x * 20),
    "cos": torch.cos,
    "pow": lambda x: x.abs() ** 1.7,
    "cube": lambda x: x**3 - x,
    "rsqrt": lambda x: torch.rsqrt(x * x + 1e-3),
    "divide": lambda x: x / 3 - 0.1,
    "lerp": lambda x: torch.lerp(x, x.flip(1), 0.3),
    "addcmul": lambda x: torch.addcmul(x, x.flip(1), x.roll(1, 1), value=0.7),
    "remainder": lambda x: (x * 10) % 0.7,
    "floor": lambda x: torch.floor(torch.sin(x) * 100),
    "fake_quantise": lambda x: torch.round(x.softmax(1) * 255) / 255,
    "threshold": lambda x: (x.tanh() > 0.1).to(x.dtype),
    "softmax": lambda x: (x * 8).softmax(1),
    "log_softmax": lambda x: (x * 8).log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "layer_norm": lambda x: F.layer_norm(x + 3, (64,)),
    "rms_norm": lambda x: F.rms_norm(x, (64,)),
    "group_norm": lambda x: F.group_norm(image(x), 2),
    "instance_norm": lambda x: F.instance_norm(image(x)),
    "normalize": F.normalize,
    "centre": lambda x: x - x.mean(0),
    "variance": lambda x: (x + 10).var(1),
    "cumsum": lambda x: x.cumsum(1),
    "product": lambda x: (x.abs() + 0.5)[:, :8].prod(1),
    "gram": lambda x: x @ x.T,
    "einsum": lambda x: torch.einsum("bhqd,bhkd->bhqk", heads(x), heads(x.flip(1))),
    "attention": lambda x: F.scaled_dot_product_attention(heads(x), heads(x.flip(1)), heads(x.flip(0)), is_causal=True),
    "masked": lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(1),
    "minus_infinity": lambda x: x.masked_fill(x < 0, -torch.inf) * 0.3,
    "avg_pool": lambda x: F.avg_pool2d(image(x), 3, 1),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(image(x), 2),
    "max_pool": lambda x: F.max_pool2d(image(x.relu()), 2),
    "bilinear": lambda x: F.interpolate(image(x), (13, 19), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(image(x), (16, 16), mode="bicubic"),
    "convolution": lambda x: F.conv2d(image(x), x.flatten()[:180].reshape(5, 4, 3, 3)),
    "transposed": lambda x: F.conv_transpose2d(image(x), x.flatten()[:180].reshape(4, 5, 3, 3), stride=2),
    "topk": lambda x: tuple(x.sin().topk(5)),
    "tied_topk": lambda x: tuple(x.round().topk(5)),
    "sort": lambda x: x.exp().sort().values,
    "scatter_add": lambda x: torch.zeros_like(x).scatter_add(1, torch.arange(64).expand(8, 64) % 3, x),
    "in_place": lambda x: x.clone().mul_(1.3).add_(0.7)[:, ::2].exp_(),
    "positions": lambda x: x + torch.sin(torch.arange(64) / 10000 ** (torch.arange(8)[:, None] / 8)).to(x.dtype),
    "inner_float32": lambda x: x.float().softmax(1).to(x.dtype) * x,
}


class Zoo(nn.Module):
    """All of them in one graph, to pay for one compilation."""

    def __init__(self, without=()):
        super().__init__()
        self.names = [name for name in OPERATORS if name not in without]

    def forward(self, x):
        return {name: OPERATORS[name](x) for name in self.names}
