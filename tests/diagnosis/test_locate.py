import copy

import pytest
import torch
from planted import MISCOMPILED, Apply, Block, buried, rows
from torch import nn

import samebits as sb
from samebits.models.copying import weights_digest


def locate(model, inputs=None, **options):
    return sb.locate(model, rows() if inputs is None else inputs, MISCOMPILED, **options)


def operators(found):
    return [each.name for each in found.operators]


@pytest.fixture(autouse=True)
def no_needless_steps(monkeypatch, request):
    """The miscompiler exists only here, so no script can show its faults. A fix takes several compilations."""
    monkeypatch.setattr("samebits.diagnosis.locating.write_script", lambda *_: None)
    if "fix" not in request.node.name:
        monkeypatch.setattr("samebits.diagnosis.locating.find_fix", lambda *_: None)


class Glued(Block):
    def forward(self, x):
        hidden = torch.atan(self.norm(x))
        return x + self.linear(hidden)


def test_code_between_children_is_traced_to_its_module_operator_and_line():
    model = buried(Glued(), at=13, depth=20)
    digest, state = weights_digest(model), torch.get_rng_state()
    found = locate(model, torch.linspace(-1, 2, 24).reshape(3, 8))
    assert (found.module, found.confirmed, operators(found)) == ("13", True, ["torch.atan"])
    assert (found.operators[0].line.file, found.operators[0].line.code) == (
        __file__,
        "hidden = torch.atan(self.norm(x))",
    )
    assert (found.stage.name, found.to_dict()["module"]) == ("Dynamo", "13")
    assert (weights_digest(model), torch.equal(state, torch.get_rng_state()), type(model[13])) == (digest, True, Glued)


def test_the_fix_works_as_pasted():
    model, x = buried(Apply(torch.atan)), rows()
    fix = locate(model, x).fix
    assert (fix.title, fix.cost > 0) == ("keep 2 eager", True)
    exec(fix.lines, {"torch": torch, "model": model})
    partly = sb.Backend("partly", MISCOMPILED[1].runner, {"compiler": "eager", "partial": True})
    assert sb.compare(model, x, ["eager", partly]).verdict == "identical"


def test_a_fault_that_needs_two_modules_fused_is_found():
    found = locate(buried(Apply(torch.sin), Apply(torch.cos), at=5, depth=8))
    assert (found.module, found.culprit.fused_with, found.confirmed) == ("6", ["5"], True)
    assert operators(found) == ["torch.sin", "torch.cos"]
    assert not any(layer.added for layer in found.profile.layers), "watching hides this fault"


def test_a_small_parent_of_two_fused_modules_is_the_module():
    found = locate(buried(nn.Sequential(Apply(torch.sin), Apply(torch.cos))))
    assert (found.module, found.culprit.fused_with, found.confirmed) == ("2", ["2.0", "2.1"], True)


def test_a_reused_module_has_its_first_name_and_all_its_calls_move():
    shared = Apply(torch.atan)
    found = locate(buried(shared, Block(), shared))
    assert (found.module, found.confirmed, found.culprit.also) == ("2", True, [])


def test_a_second_faulty_module_is_named_too():
    found = locate(buried(Apply(torch.atan), Glued()))
    assert (found.module, found.culprit.also, found.confirmed) == ("2", ["3"], True)


def test_a_write_to_an_input_with_integer_outputs_keywords_and_a_dict_of_modules():
    class Step(nn.Module):
        def forward(self, x, *, state):
            state.atan_()
            return x.argmax(1)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"body": buried(), "step[0]": Step()})

        def forward(self, x, state):
            return {"best": self.parts["step[0]"](self.parts["body"](x), state=state)}

    state = rows()
    before = state.clone()
    found = locate(Net().eval(), {"x": rows(), "state": state})
    assert (found.module, found.confirmed, found.culprit.fault.kind) == ("parts.step[0]", True, "side effect")
    assert (operators(found), torch.equal(state, before)) == (["Tensor.atan_"], True)


def test_a_write_to_a_buffer():
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.ones(8))

        def forward(self, x):
            return x + self.state.mul_(0.9).atan_()

    found = locate(nn.Sequential(Memory()))
    assert (found.module, found.confirmed, operators(found)) == ("0", True, ["Tensor.atan_"])


def test_a_fault_that_stays_without_the_part_is_not_confirmed():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Apply(torch.atan)

        def forward(self, x):
            return torch.atan(self.inner(x) / 9)

    found = locate(buried(Twice()))
    assert (found.module, found.confirmed, found.culprit.rest_is_sound) == ("2.inner", False, False)
    assert found.summary.startswith("Not confirmed")


def test_a_fault_that_the_outputs_hide_is_a_finding_but_not_confirmed():
    found = locate(buried(nn.Sequential(Apply(torch.atan), Apply(lambda x: 1 + 1e-8 * x.clamp(-9, 9))), at=4))
    assert (found.verdict, found.module, found.confirmed, "fault" in found.findings) == ("rounding", "4.0", False, True)


def test_the_faulty_call_of_a_generator_is_the_one_taken_apart():
    calls = (torch.full((2, 8), value) for value in (0.0, 0.0, 1.0))
    found = locate(nn.Sequential(nn.ReLU(), Apply(torch.atan)), calls)
    assert (found.module, found.confirmed, found.sample) == ("1", True, 4)


def test_a_crash_is_located_and_fixed():
    class Fragile(nn.Module):
        def forward(self, x):
            return x[:, torch.atan(torch.full((1,), 1.5)).long()]

    found = locate(buried(Fragile(), at=4))
    assert (found.module, found.confirmed, found.culprit.fault.kind, found.fix.cost) == ("4", True, "crash", None)


def test_a_hugging_face_model_with_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, initializer_range=0.3, **sizes)
    ).eval()
    model.model.layers[0].mlp.act_fn = Apply(torch.atan)
    found = locate(model, {"input_ids": torch.arange(6)[None]})
    assert (found.module, found.confirmed, found.skipped) == ("model.layers.0.mlp.act_fn", True, [])
    assert {each.kind for each in found.profile.layers} == {"embedding", "norm", "attention", "feed-forward", "other"}


def test_float32_is_the_fix_for_a_layer_that_overflows_in_half_precision():
    model = buried(Apply(lambda x: (x * 400).square() / 1e5))
    found = sb.locate(model, rows(), ["eager", "eager:dtype=f16"])
    assert (found.module, found.confirmed, found.fix.title) == ("2", True, "run 2 in float32")


def test_a_served_module_is_compared_layer_by_layer():
    model = buried()
    served = copy.deepcopy(model)
    served[3].linear.bias.data += 0.1
    found = sb.locate(model, rows(), ["eager", sb.Backend.from_callable(served)])
    assert (found.module, found.confirmed) == ("3.linear", True)


def test_compiled_parametrised_and_hooked_modules():
    model = buried()
    nn.utils.parametrizations.weight_norm(model[3].linear)
    model[3].linear.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    model[1] = torch.compile(model[1], backend="eager")
    served = copy.deepcopy(model)
    served[3].linear.bias.data += 0.1
    found = sb.locate(model, rows(), ["eager", sb.Backend.from_callable(served)])
    assert (found.module, found.confirmed) == ("3.linear", True)
    assert [each.name for each in found.profile.layers if each.added] == ["3.linear"]


def test_a_backend_without_parts_is_not_located():
    model = buried()
    found = sb.locate(model, rows(), ["eager", sb.Backend.from_callable(lambda x: model(x) + 1)])
    assert (found.verdict, found.module, found.confirmed, "whole" in found.skipped[0]) == ("fault", None, False, True)


def test_no_budget_no_claim():
    found = locate(buried(Apply(torch.atan)), budget=0)
    assert (found.verdict, found.module, found.builds, "time budget" in found.skipped[0]) == ("fault", None, 0, True)


def test_an_inconclusive_comparison_locates_nothing():
    found = sb.locate(nn.Dropout(), rows(), ["eager", "eager"])
    assert (found.verdict, found.module, found.unanswered) == ("inconclusive", None, True)


def test_compilations_grow_with_the_logarithm_of_the_depth():
    class Chain(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.depth = depth

        def forward(self, x):
            for place in range(self.depth):
                x = torch.atan(x) if place == self.depth // 3 else x.flip(1)
            return x

    shallow, deep = (locate(Chain(depth)) for depth in (26, 104))
    assert operators(shallow) == operators(deep) == ["torch.atan"]
    assert deep.builds - shallow.builds <= 2
