import copy

import pytest
import torch
from helpers import needs, needs_torchscript
from torch import nn

import samebits as sb

X = torch.linspace(-2, 2, 96).sin().view(12, 8)


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
    model(torch.randn(32, 8) * 5 + seed)
    return model.eval()


def through_data(model, new):
    for name, tensor in model.state_dict().items():
        tensor.data.copy_(new.state_dict()[name])


def optimiser_step(model, new):
    model.train()(X).square().sum().backward()
    torch.optim.SGD(model.eval().parameters(), 0.01).step()


CHANGES = {
    "load": lambda model, new: model.load_state_dict(new.state_dict()),
    "assign": lambda model, new: model.load_state_dict(new.state_dict(), assign=True),
    "through data": through_data,
    "one buffer": lambda model, new: model[1].running_mean.add_(1),
    "optimiser": optimiser_step,
    "new layer": lambda model, new: model.__setitem__(2, new[2]),
    "cast": lambda model, new: model.bfloat16(),
}
DEFENCES = {
    "exact": sb.exact,
    "supervisor": sb.supervisor,
    "served supervisor": lambda model: sb.supervisor(model, serve="openblas", share=0.5),
    "keyed noise": lambda model: sb.keyed_noise(model, b"key", 1),
    "embedding noise": lambda model: sb.embedding_noise(model, 1e-7),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("defence", DEFENCES)
def test_a_change_to_the_model_is_served_whole(defence, change):
    defended = DEFENCES[defence](model := network(0))
    defended(X)
    CHANGES[change](model, network(1))
    x = X.to(model[0].weight.dtype)
    if change == "cast" and defence in ("served supervisor", "keyed noise"):
        with pytest.raises(sb.SamebitsError, match="float32"):
            defended(x)
    else:
        torch.testing.assert_close(defended(x), model(x), rtol=0, atol=0.1 if change == "cast" else 1e-5)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("defence", DEFENCES)
def test_weights_loaded_into_the_defence_are_served_whole(defence, copied, assign):
    model, new = network(0), network(1)
    defended = DEFENCES[defence](model)
    defended = copy.deepcopy(defended) if copied else defended
    defended(X)
    defended.load_state_dict(DEFENCES[defence](new).state_dict(), assign=assign)
    torch.testing.assert_close(defended(X), new(X), rtol=0, atol=1e-5)
    assert torch.equal(model(X), (network(0) if copied else new)(X))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("fallback", ["exact", "abstain"])
def test_a_guard_refuses_other_weights_on_every_call(change, fallback):
    guarded = sb.guard(model := network(0), X, ["eager"], fallback=fallback)
    guarded(X)
    CHANGES[change](model, network(1))
    for _ in range(2):
        with pytest.raises(sb.UsageError, match="calibrate again"):
            guarded(X)


def test_a_guard_takes_its_own_weights_back_and_no_cast():
    guarded = sb.guard(model := network(0), X, ["eager"], serve="openblas", spot_check=1)
    before = guarded(X)
    model.load_state_dict(network(1).state_dict())
    model.load_state_dict(network(0).state_dict(), assign=True)
    assert torch.equal(guarded(X), before) and not guarded.counts.breaches
    with pytest.raises(sb.UsageError, match="cast to bfloat16"):
        guarded.bfloat16()(X.bfloat16())


@pytest.mark.parametrize("defence", [sb.exact, sb.supervisor])
def test_casting_a_defence_leaves_the_model_and_then_refuses_its_changes(defence):
    defended = defence(model := network(0)).bfloat16()
    torch.testing.assert_close(defended(X.bfloat16()).float(), model(X), rtol=0, atol=0.1)
    model.load_state_dict(network(1).state_dict())
    with pytest.raises(sb.UsageError, match="apply the defence again"):
        defended(X.bfloat16())


@pytest.mark.parametrize("defence", [sb.exact, sb.supervisor])
@pytest.mark.parametrize("change", ["load", "assign"])
def test_a_compiled_defence_follows_too(defence, change):
    compiled = torch.compile(defence(model := network(0)), backend="aot_eager")
    compiled(X)
    CHANGES[change](model, network(1))
    torch.testing.assert_close(compiled(X), model(X))


@pytest.mark.parametrize("backend", [needs("onnxruntime")])
def test_a_converted_backend_is_converted_again(backend):
    supervised = sb.supervisor(model := network(0), backend)
    supervised(X)
    model.load_state_dict(network(1).state_dict())
    torch.testing.assert_close(supervised(X), model(X))


def test_a_function_of_the_users_cannot_follow():
    supervised = sb.supervisor(model := network(0), sb.Backend.from_callable(network(0)))
    model.load_state_dict(network(1).state_dict())
    with pytest.raises(sb.UsageError, match="make the supervisor again"):
        supervised(X)


def test_a_large_weight_that_is_overwritten_behind_pytorchs_back_is_noticed():
    supervised, x = sb.supervisor(model := nn.Linear(1024, 512)), torch.randn(2, 1024)
    supervised(x)
    model.weight.data.mul_(2)
    assert torch.equal(supervised(x), model(x))


def test_noisy_tokens_follow_the_model():
    model, new = (nn.Sequential(nn.Embedding(9, 8), network(seed)).eval() for seed in (0, 1))
    noisy = sb.embedding_noise(model, 1e-7)
    model.load_state_dict(new.state_dict(), assign=True)
    tokens = torch.arange(9)
    torch.testing.assert_close(noisy(tokens), new(tokens))
    model[1][2] = nn.Linear(16, 2)
    torch.testing.assert_close(noisy(tokens), model(tokens))
    assert noisy.double()(tokens).dtype == torch.float64 and model(tokens).dtype == torch.float32


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_scripted_model_is_followed_too():
    supervised = sb.supervisor(model := torch.jit.script(network(0)))
    supervised(X)
    model.load_state_dict(network(1).state_dict())
    torch.testing.assert_close(supervised(X), network(1)(X))
