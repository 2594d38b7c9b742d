import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import needs
from torch import nn

import samebits as sb


def switches():
    compiled = []
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: compiled.append(graph) or graph)(torch.ones(1))
    flags = torch.backends.mha.get_fastpath_enabled(), torch.backends.cuda.flash_sdp_enabled()
    return len(compiled), *flags, torch.get_num_threads()


def test_threads_get_their_own_answers_and_leave_every_switch_as_it_was():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(80, 3))
    batches, before = torch.randn(10, 4, 5, 16), switches()
    defences = [
        sb.supervisor(model, "openblas"),
        sb.supervisor(model, "eager:threads=2"),
        sb.supervisor(model, "inductor:compiler=eager"),
        sb.guard(model, batches[0], ["eager"], serve="openblas"),
        sb.exact(model, "float64"),
    ]
    jobs = [(defence, batch) for batch in batches for defence in defences] * 2
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda job: job[0](job[1]), jobs))
    finally:
        sys.setswitchinterval(interval)
    assert defences[0].counts.checked == defences[3].counts.served == 80
    assert all(torch.equal(output, defence(batch)) for output, (defence, batch) in zip(found, jobs, strict=True))
    assert switches() == before


def test_a_compiler_that_stops_on_a_later_call_is_refused_for_that_call(mlp, x):
    supervised = sb.supervisor(mlp, "inductor:compiler=eager")
    first = supervised(x)
    with torch.compiler.set_stance("force_eager"), pytest.raises(sb.CannotRun, match="ran uncompiled"):
        supervised(x)
    assert torch.equal(supervised(x), first)


def test_a_library_that_a_later_call_does_not_reach_is_refused():
    supervised = sb.supervisor(lambda x: x @ x.T, "openblas")
    supervised(torch.randn(4, 4))
    with pytest.raises(sb.CannotRun, match="did not reach the library"):
        supervised(torch.randn(4, 4).bfloat16())


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_no_bit(mode):
    model, x = nn.Linear(512, 64), torch.randn(9, 7, 512).transpose(0, 1)
    expected = sb.supervisor(model, "openblas")(x), sb.exact(model)(x)
    with mode():
        found = sb.supervisor(model, "openblas")(x.clone()), sb.exact(model)(x.clone())
    assert all(map(torch.equal, found, expected))


def test_a_library_also_serves_a_model_that_enters_inference_mode(mlp, x):
    found = sb.supervisor(torch.inference_mode()(lambda x: mlp(x)), "openblas")(x)
    assert torch.equal(found, sb.supervisor(mlp, "openblas")(x))


DEFENCES = {
    "exact": lambda model, x: sb.exact(model),
    "float64 kernel": lambda model, x: sb.exact(model, "float64"),
    "guard": lambda model, x: sb.guard(model, x, ["eager"]),
    "served guard": lambda model, x: sb.guard(model, x, ["eager"], serve="openblas"),
    "supervisor": lambda model, x: sb.supervisor(model, "openblas"),
    "keyed noise": lambda model, x: sb.keyed_noise(model, b"key"),
    "embedding noise": lambda model, x: sb.embedding_noise(model, seed=0),
}


@pytest.mark.parametrize("defence", DEFENCES)
def test_an_empty_batch_gives_an_empty_output(defence):
    layers = nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.AvgPool1d(2), nn.TransformerEncoderLayer(4, 2, batch_first=True)
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3), nn.Softmax(1)).eval(), torch.randn(4, 2, 10)
    assert DEFENCES[defence](model, x)(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("backend", [needs("onnxruntime")])
def test_an_empty_batch_needs_no_export(mlp, x, backend):
    assert sb.supervisor(mlp, backend)(x[:0]).shape == (0, 5)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("defence", DEFENCES)
def test_a_lazily_negated_view_is_read_as_its_values(defence, rows):
    model, x = nn.Sequential(nn.Tanh() if rows == 1 else nn.Identity(), nn.Linear(1, 3)).eval(), torch.randn(rows, 1)
    defended, negated = DEFENCES[defence](model, x), torch.complex(x, -x).conj().imag
    assert negated.is_neg() and torch.equal(defended(negated), defended(x))
    assert sb.output_hash(negated) == sb.output_hash(x)
