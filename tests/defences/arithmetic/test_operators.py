# ruff: noqa: E501
import contextlib
import math

import pytest
import torch
from helpers import needs_torchscript
from torch import nn
from torch.nn import functional as F

import samebits as sb

MASK = torch.ones(6, 6, dtype=torch.bool).triu(1)
CASES = {
    "arithmetic": lambda x: (1 - x) / 3 + 2 / (x.abs() + 1) - torch.add(x, x, alpha=0.3) + x[0] * x.double().float(),
    "in place": lambda x: F.silu(x.clone().mul_(3).div_(7).sub_(1), inplace=True).add_(x),
    "out": lambda x: torch.exp(x, out=torch.empty_like(x)),
    "powers": lambda x: x**2 + x**3 + x**5 + 2**x + x.abs() ** 0.3 + (x.abs() + 1) ** -0.5 + x**0,
    "integers": lambda x: (torch.arange(6) / 4 + torch.arange(6) * 0.1 + torch.arange(6) // 4).sqrt() + x,
    "ranges": lambda x: x + torch.arange(0.5, 3.5, 0.5) + torch.linspace(-1, 1, 6),
    "activations": lambda x: F.elu(x) + F.selu(x) + F.celu(x, 2) + F.hardswish(x) + F.leaky_relu(x) + F.logsigmoid(x),
    "gates": lambda x: F.glu(F.prelu(x, x[0, :, 0, 0])) + F.softplus(x, 2)[..., :3] + F.softsign(x)[..., 3:],
    "sums": lambda x: x.sum() + x.mean((0, 2), keepdim=True) + x.sum(axis=1)[:, None] + x.cumsum(2),
    "spreads": lambda x: x.var(1) + x.std(-1, unbiased=False)[:, :1] + x.var(1, correction=2) + torch.var_mean(x, 1)[1],
    "lengths": lambda x: F.normalize(x, dim=1)[:, 0] + x.norm(dim=1) + x.norm(1, 1) + F.cosine_similarity(x, x + 1),
    "softmax": lambda x: x.softmax(1) + F.log_softmax(x, -1) + x.logsumexp(2, keepdim=True),
    "norms": lambda x: F.layer_norm(x, (6, 6), x[0, 0], x[0, 1]) + F.rms_norm(x, [6]) + F.group_norm(x, 2, x[0, :, 0, 0]),
    "batch norm": lambda x: F.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1].exp(), x[0, :, 1, 1]) + F.instance_norm(x),
    "products": lambda x: x @ x[0] + x @ x[0, 0] + (x @ x[0, 0, 0])[..., None] + x[0, 0, 0] @ x[0, 0, 1],
    "added products": lambda x: torch.baddbmm(x[0], x[1], x[0], beta=0.5, alpha=2) + torch.addmm(*x[0, :3]),
    "einsum": lambda x: torch.einsum("bhid,bhjd->bihj", x, x) + torch.einsum("...ij,jk,lk", x, x[0, 0], x[0, 1]).transpose(1, 2),
    "convolution": lambda x: F.conv2d(x, x[:, :2, :3, :2], x[0, 0, 0, :2], (1, 2), (2, 1), (2, 1), groups=2),
    "same padding": lambda x: F.conv1d(x[0], x[1, :, :, :3], padding="same", dilation=2),
    "unbatched 3d": lambda x: F.conv3d(x, x[None, :, :2, :3, :3]),
    "transposed": lambda x: F.conv_transpose2d(x, x[0, :, None, :3, :3], None, 2, 1, 1, groups=2),
    "pooling": lambda x: F.avg_pool2d(x, 3, 2, 1, True) + F.avg_pool2d(x, 3, 2, 1, True, False) + F.max_pool2d(x, 3, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 3)) + F.adaptive_avg_pool2d(x, 1) + F.avg_pool2d(x, (3, 4), 1, divisor_override=5),
    "nearest": lambda x: F.interpolate(x, scale_factor=1.5) + F.interpolate(x, 9, mode="nearest-exact"),
    "smooth": lambda x: F.interpolate(x, 9, mode="bilinear") + F.interpolate(x, 9, mode="bicubic", align_corners=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], MASK, enable_gqa=True),
    "biased attention": lambda x: F.scaled_dot_product_attention(x, x[:1], x[1:], x[0, 0].masked_fill(MASK, -math.inf), scale=0.2),
    "order": lambda x: x.topk(2).values + x.sort(1).values[..., :2] + x.max(-1, keepdim=True).values + x.argmax(),
    "empty": lambda x: F.linear(x[:0], x[0, 0]).softmax(-1).sum(0) + F.linear(x[..., :0], x[0, 0, :, :0], x[0, 0, 0]),
}  # fmt: skip


def everything(x):
    return {name: case(x) for name, case in CASES.items()}


@pytest.fixture
def x():
    """Integers over a power of two, since a random float's bits depend on the processor."""
    return ((torch.arange(288) * 7919 % 1009 - 504) / 256).view(2, 4, 6, 6)


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_pytorchs_values_with_the_same_bits_on_both_kernels(name, x):
    found, before = sb.exact(CASES[name])(x), x.clone()
    torch.testing.assert_close(found, CASES[name](x), rtol=2e-5, atol=2e-5)
    assert sb.output_hash(found) == sb.output_hash(sb.exact(CASES[name], "float64")(x))
    assert torch.equal(x, before)


@pytest.mark.parametrize("name", ["arithmetic", "softmax", "norms", "products", "convolution", "attention"])
def test_half_precision_keeps_its_type(name, x):
    torch.testing.assert_close(sb.exact(CASES[name])(x.bfloat16()), CASES[name](x.bfloat16()), rtol=0.03, atol=0.1)


GOLDEN = "90e799785134de4a050e2ae235dc2e0021d3abea8a688d713840dcb593938e0a"


def test_version_1_has_these_bits_for_ever(x):
    exact = sb.exact(everything, version=1)
    assert (exact.version, sb.output_hash(exact(x))) == (1, GOLDEN)


def test_the_compiler_changes_no_bit(x):
    assert sb.output_hash(torch.compile(sb.exact(everything, version=1), fullgraph=True)(x)) == GOLDEN


@pytest.mark.parametrize(
    "function", [F.hardsigmoid, lambda x: F.upsample_nearest(x, 9), lambda x: torch.tan_(x), torch.rand_like]
)
@pytest.mark.filterwarnings("ignore")
def test_no_operator_slips_past_while_it_is_traced(function, x):
    called = []

    def record(graph, examples):
        called.extend(getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    # PyTorch 2.13 wraps the refusal in an error of its own.
    with contextlib.suppress(sb.NotExact if torch.__version__ >= "2.14" else (sb.NotExact, RuntimeError)):
        torch.compile(sb.exact(function), backend=record)(x)
        assert "_traced" in called
    assert not {"hardsigmoid", "upsample_nearest", "tan_", "rand_like"} & set(called)


def test_the_compiler_keeps_a_round_trip_through_half_precision():
    model, x = sb.exact(lambda x: (x - x.half().float()) / 3 + (x.t() * 2).argmax()), torch.randn(5, 7) * 100
    assert sb.compare(model, x, ["eager", "inductor:dynamic=on"]).verdict == "identical"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_changes_no_bit(x):
    with torch.device("cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "MASK", MASK.cuda())
        assert sb.output_hash(sb.exact(everything, version=1)(x.cuda())) == GOLDEN


@torch.library.custom_op("samebits_tests::add", mutates_args=())
def foreign_add(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.atan, "atan"),
        (lambda x: torch.fft.rfft(x), "fft_rfft"),
        (lambda x: torch.arange(3).lgamma(), "lgamma"),
        (lambda x: x + torch.randint(3, [1]), "randint"),
        (lambda x: F.dropout(x, 0.5), "dropout"),
        (lambda x: F.batch_norm(x, None, None, training=True), "batch_norm"),
        (lambda x: x.double().exp(), "exp"),
        (lambda x: x.round(decimals=2), "round"),
        (lambda x: x.index_add(0, torch.tensor([0, 0]), x), "index_add"),
        (lambda x: F.embedding(torch.tensor([0]), x[0, 0], max_norm=1.0), "embedding_renorm"),
        (lambda x: torch.mm(x[0, 0], x[0, 0], torch.float32), "mm"),
        (lambda x: x.numpy().sum(), "numpy"),
        (foreign_add, "samebits_tests::add"),
        (nn.GRU(6, 6), "gru"),
    ],
)
def test_an_operator_without_a_rule_is_refused_by_name(function, name, x):
    with pytest.raises(sb.NotExact, match=f"operator {name}:"):
        sb.exact(function)(x[0] if name == "gru" else x)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_torchscript_is_refused(x):
    traced = torch.jit.trace(torch.exp, x)
    with pytest.raises(sb.NotExact, match="exp runs in TorchScript"):
        sb.exact(lambda x: traced(x))(x)
    with pytest.raises(sb.NotExact, match="TorchScript"):
        sb.exact(torch.jit.trace(nn.Linear(6, 6), x))


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_torchscript_is_refused_on_a_later_call_too(x):
    scripted = torch.jit.script(nn.Tanh())
    exact = sb.exact(lambda x, run=scripted.forward: x if len(x) > 1 else run(x))
    exact(x)
    with pytest.raises(sb.NotExact, match="tanh runs in TorchScript"):
        exact(x[:1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 1j,
        lambda x: x.to(torch.complex64).sum(),
        lambda x: x.to(torch.complex64).cumsum(0),
        lambda x: (x * 1.7e9).sin(),
        lambda x: F.linear(x, x[0, 0], x[0, 0, 0, :1]),
        lambda x, sparse=MASK.float().to_sparse(): sparse @ x[0, 0],  # noqa: B008
    ],
)
def test_what_a_rule_cannot_compute_is_refused(function, x):
    function(x)
    with pytest.raises(sb.NotExact):
        sb.exact(function)(x)


def test_a_model_that_the_user_compiled_keeps_its_bits(mlp):
    graphs, x = [], torch.randn(3, 64)
    exact = sb.exact(torch.compile(mlp, backend=lambda graph, _: graphs.append(graph) or graph))
    assert all(torch.equal(exact(x), sb.exact(mlp)(x)) for _ in range(2)) and not graphs
