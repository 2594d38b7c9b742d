import pytest
import torch
from torch import nn

import samebits as sb
from samebits.comparison import preparing

SEEN = []


class Watched(nn.Linear):
    def forward(self, x):
        SEEN.append(self.weight)
        return super().forward(x)


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(preparing, "SMALL", 0)
    SEEN.clear()


def test_sides_and_the_reference_share_the_callers_weights(x):
    model = Watched(64, 5).eval()
    assert sb.compare(model, x, ["eager", "openblas"]).ok
    assert ({weight.data_ptr() for weight in SEEN}, len(set(map(id, SEEN))) > 2) == ({model.weight.data_ptr()}, True)


def test_a_model_that_writes_to_its_weights_gets_copies(x):
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.05, 0.05)
            return super().forward(x)

    model = Clamped(64, 5).eval()
    before = model.weight.clone()
    assert sb.compare(model, x, ["eager", "openblas"]).ok
    assert torch.equal(model.weight, before)


def test_a_later_write_to_shared_weights_is_noticed(x):
    class Late(nn.Linear):
        def forward(self, x):
            if len(x) == 3:
                self.bias.data.fill_(1)
            return super().forward(x)

    with pytest.raises(sb.UsageError, match="weight bias was written to"):
        sb.compare(Late(64, 5).eval(), [x, x[:3]], ["eager", "openblas"])


def test_copies_that_do_not_fit_are_held_one_at_a_time(x, monkeypatch):
    class Alone(Watched):
        def forward(self, x):
            held.append(len({id(weight) for weight in (*SEEN, self.weight) if weight.numel() and weight.itemsize == 2}))
            return super().forward(x)

    model, on, held = Alone(64, 5).eval(), ["eager", "eager:dtype=bf16", "eager:dtype=f16"], []
    together = sb.compare(model, list(x.split(4)), on)
    assert max(held) == 4
    monkeypatch.setattr(preparing, "copies_fit", lambda *_: False)
    SEEN.clear()
    held.clear()
    assert (sb.compare(model, list(x.split(4)), on).to_dict(), max(held)) == (together.to_dict(), 1)
