"""Operators without a float64 kernel still get a reference."""

import pytest
import torch
import transformers
from helpers import against, faults
from torch import nn
from torch._decomp import register_decomposition

import samebits as sb
from samebits.reference.model import Reference

ENDS = torch.tensor([8, 8, 24, 32], dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((32, 16), (4, 16, 24), ENDS),
        ((4, 24, 16), (16, 32), ENDS),
        ((16, 32), (32, 24), ENDS),
        ((4, 8, 16), (4, 16, 24), None),
    ],
)
def test_grouped_products_are_judged(left, right, ends, dtype):
    def product(left, right):
        return nn.functional.grouped_mm(left, right, offs=ends)

    operands = torch.randn(left).to(dtype), torch.randn(right).to(dtype)
    factor = 1 + 100 * torch.finfo(dtype).eps
    result = against(product, sb.Call(operands), lambda *operands: product(*operands) * factor)
    assert faults(result) == [("served", "values")]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_mixture_of_experts_is_judged(kind):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **counts, num_local_experts=4, use_cache=False)
    grouped, looped, swapped = (
        transformers.AutoModel.from_config(config.__class__(**config.to_dict()), experts_implementation=way).eval()
        for way in ("grouped_mm", "eager", "eager")
    )
    for twin in (looped, swapped):
        twin.load_state_dict(grouped.state_dict())
    experts = swapped.layers[0].mlp.experts
    experts.down_proj.data = experts.down_proj.data.flip(0)
    tokens = torch.randint(64, (2, 9))
    assert against(grouped, tokens, lambda tokens: looped(tokens)).verdict in ("identical", "rounding")
    assert faults(against(grouped, tokens, lambda tokens: swapped(tokens))) == [("served", "values")]


def float32_only(name):
    @torch.library.custom_op(f"samebits_tests::{name}", mutates_args=())
    def third(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            raise NotImplementedError("float32 only")
        return x / 3

    return getattr(torch.ops.samebits_tests, name).default


def test_an_operator_without_a_float64_kernel_runs_as_its_decomposition(x):
    third = float32_only("decomposed")
    register_decomposition(third)(lambda x: x / 3)
    assert faults(against(lambda x: third(x), x, lambda x: x / 3.0001)) == [("served", "values")]


def test_an_operator_with_neither_is_inconclusive(x):
    third = float32_only("opaque")
    assert sb.compare(lambda x: third(x), x, ["eager", "eager"]).verdict == "inconclusive"


def test_a_product_with_int8_weights_is_judged(x):
    weight, scales = torch.randint(-127, 127, (32, 64), dtype=torch.int8), torch.rand(32)
    result = against(
        lambda x: torch._weight_int8pack_mm(x, weight, scales), x, lambda x: x @ (weight * scales[:, None]).T
    )
    assert result.verdict == "rounding"


def test_inference_mode_changes_no_simulation(mlp, x):
    def simulated(model):
        return Reference(sb.load_model(model).module, None, torch.float32, 0).simulate(sb.Call(x), 0)[""]

    assert torch.equal(simulated(torch.inference_mode()(lambda x: mlp(x))), simulated(lambda x: mlp(x)))
