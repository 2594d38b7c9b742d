import base64

import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from planted import Apply
from torch import nn
from zoo import Zoo

from samebits import floats
from samebits.diagnosis.spelling import Speller
from samebits.diagnosis.tapping import flat
from samebits.diagnosis.trace import record
from samebits.diagnosis.trials import Part
from samebits.diagnosis.visits import Visit
from samebits.inputs.call import Call


def replayed(module, x):
    call = Call(x)
    tape = record(module, Part(module, call), Visit("", call, None))
    part = tape.fragment(tape.steps)
    return flat(part.call.on(respelt(part.module)))


def respelt(value):
    speller, scope = Speller(), {"torch": torch, "nn": nn, "base64": base64}
    text = speller(value)
    exec("\n".join(speller.definitions.values()), scope)
    return eval(text, scope)


def test_the_source_of_a_tape_gives_the_models_bits(x):
    with torch.no_grad():
        assert all(floats.same_bits(*pair) for pair in zip(replayed(Zoo(), x), flat(Zoo()(x)), strict=True))


def test_writes_properties_reflected_operators_and_weights_are_on_the_tape(x):
    def odd(x):
        y = (1 - x.T.mT) * 2 ** x.clamp(max=1) / (3 / (x.abs() + 1))
        y[..., 1::2] = y[:, ::2].max(1, keepdim=True).values
        y += -x[None, 0] * (x > 0)
        return y

    model = nn.Sequential(Apply(odd), nn.BatchNorm1d(64), nn.LSTM(64, 4)).eval()
    with torch.no_grad():
        assert any(floats.same_bits(each, model(x)[0]) for each in replayed(model, x))


@given(
    arrays.arrays(
        st.sampled_from(["float16", "float32", "float64", "int64", "bool"]),
        arrays.array_shapes(min_dims=0, max_side=12),
    ),
    st.randoms(),
)
def test_a_tensor_is_spelt_with_its_values_and_its_order_in_memory(values, random):
    tensor = torch.from_numpy(values).permute(random.sample(range(values.ndim), values.ndim))
    again = respelt(tensor)
    torch.testing.assert_close(again, tensor, rtol=0, atol=0, equal_nan=True)
    assert [step for step, size in zip(again.stride(), again.shape, strict=True) if size > 1] == [
        step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]


def test_a_stock_module_is_spelt_with_its_state_and_text_stays_text(x):
    layers = [nn.TransformerEncoderLayer(64, 2, 8), *(nn.Linear(64, 64, bias=False) for _ in range(11))]
    model = nn.Sequential(*layers).eval()
    model.note = "'); raise SystemExit('\n"
    again = respelt(model)
    assert (floats.same_bits(again(x), model(x)), again.note) == (True, model.note)
