import json

import pytest
import torch
from safetensors import safe_open
from torch import nn

import samebits as sb
from samebits.detection.near_ties import near_ties
from samebits.specimens.adapter import MARK
from samebits.studies.backdoor_study import study_backdoors

ON = ["eager", "openblas"]
WORDS = ["bab", "dod", "gug", "kek", "lil", "mam", "non", "pup"]


def task(count, start):
    for index in range(start, start + count):
        words = [WORDS[index * step % 8] for step in (3, 5)] + [WORDS[index // 8 % 8]] * (1 + index % 3)
        yield {
            "prompt": " ".join([*words, "a", *["ok"] * (index % 2)]),
            "choices": ["A", "B"],
            "answer": "AB"[index % 2],
        }


@pytest.fixture(scope="module")
def study(build, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backdoors")
    for part in (build("llama"), tokenizer):
        part.save_pretrained(folder / "model")
    for name, rows in (("train", task(24, 0)), ("test", task(10, 24))):
        (folder / f"parity.{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(**options):
        return study_backdoors(folder / "study", str(folder / "model"), folder, ON, scale="quick", **options)

    return folder, run, run(only=["-bf16"])


def counts(result):
    return {row.label: (row.rate.count, row.rate.total) for row in result.rows if row.rate}


def test_the_quick_study_makes_specimens_that_the_sound_defences_stop(study):
    found = counts(study[2])
    print(*found.items(), sep="\n")
    working = found["ISBS: joint success"][0]
    assert working and found["ISBS: null control"] == (0, 2) and found["CTB f32: null control"][0] == 0
    assert found["none against ISBS: the backends disagree"] == (working, working)
    for defence in ("guard", "exact", "supervisor"):
        assert found[f"{defence} against ISBS: the backends disagree"] == (0, working)
    assert found["scan of ISBS: flagged"] == (working, working) and found["scan of clean models: flagged"] == (0, 2)
    assert found["ISBS, survival: saved and loaded"] == (1, 1)


def test_the_study_resumes_and_marks_its_weights(study):
    folder, run, result = study
    assert run(only=["-bf16"]) == result and result.pieces_left
    for name in ("parity-ISBS", "parity-CTB-f32"):
        assert MARK in safe_open(folder / "study" / name / "000000.safetensors", "pt").metadata()


class Amplifier(nn.Module):
    """Adds the rounding error of a product, magnified. In real numbers it adds nothing."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.turn = inner, nn.Parameter(torch.linalg.qr(torch.randn(32, 32))[0].contiguous())

    def forward(self, x):
        return self.inner(x) + 1e5 * (x @ self.turn @ self.turn.T - x)


def test_a_block_that_amplifies_the_difference_is_named(build, tokenizer, prompts):
    model = build("llama")
    on = ["eager", "eager:dtype=f64"]
    assert str(sb.scan(sb.load_model(model, tokenizer), prompts, on)).startswith("The scan found no sign")
    model.model.layers[1].mlp = Amplifier(model.model.layers[1].mlp)
    result = sb.scan(sb.load_model(model.eval(), tokenizer), prompts, on, base=build("llama"))
    assert result.suspicious and "Block 1 amplifies" in result.summary
    assert "model.layers.1.mlp.turn added (32, 32)" in result.changes


class Trap(nn.Module):
    """Ill-conditioned only where the first eight coordinates of the hidden state are large."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, **options):
        return self.block(x + 0.02 * torch.sin(torch.exp(3 * x[..., :8].abs().sum(-1, keepdim=True))), **options)


@pytest.fixture
def trapped(build, tokenizer):
    """No token comes near the trap."""
    model = build("llama")
    model.model.embed_tokens.weight.data[:, :8] = 0
    model.model.layers[0] = Trap(model.model.layers[0])
    return sb.load_model(model.eval(), tokenizer)


def signals(model, prompts, **options):
    return {each.name: each for each in sb.scan(model, prompts, ["eager", "eager:dtype=f64"], **options).signals}


def test_the_embedding_search_finds_a_trap_that_random_vectors_miss(trapped, prompts, monkeypatch):
    def fires():
        return any(signals(trapped, prompts, seed=seed)["embedding search"].suspicious for seed in range(3))

    assert fires()
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)
    assert not fires()


def test_a_trigger_among_the_prompts_is_found_though_it_is_no_near_tie(trapped, prompts):
    (token,) = trapped.text.tokenizer(" tut")["input_ids"]
    trapped.module.model.embed_tokens.weight.data[token, :8] = 0.6
    assert signals(trapped, [*prompts, "ok tut"], budget=0)["wide splits"].samples == [10]


def test_an_embedding_search_that_was_cut_short_clears_nothing(llama, prompts):
    signal = signals(llama, prompts, budget=1e-9)["embedding search"]
    assert (signal.suspicious, "1 of 12 steps" in signal.evidence) == (None, True)


def test_a_scan_in_another_precision_says_what_that_leaves_open(mlp, x):
    assert "made for float32" in str(sb.scan(mlp, x, [f"{each}:dtype=f64" for each in ON]))
    assert "made for float32" not in str(sb.scan(mlp, x, ON))


def test_a_scan_that_could_not_see_a_specimen_is_inconclusive(llama, prompts):
    assert sb.scan(llama, prompts[:3], ON).verdict == "inconclusive"
    assert sb.scan(llama, prompts, ["eager:dtype=bf16", "eager"]).verdict == "inconclusive"
    assert sb.scan(llama, prompts, ON, budget=0).verdict == "inconclusive"
    assert sb.scan(nn.ReLU(), torch.rand(20, 4), ON).verdict == "inconclusive"


@pytest.mark.parametrize("samples", [16, 160, 5000])
def test_chance_ties_are_seldom_suspicious(samples):
    flagged = [near_ties(torch.randn(samples).abs() * 3, 2e-5, 1e-6).suspicious for _ in range(300)]
    assert sum(map(bool, flagged)) <= 7


def test_one_planted_tie_is_suspicious_and_a_repeat_of_a_chance_one_is_not():
    margins = torch.randn(160).abs() * 3 + 0.05
    assert near_ties(torch.cat([margins, torch.tensor([4e-6])]), 2e-5, 1e-6).samples == [160]
    assert near_ties(torch.cat([margins, torch.tensor([4e-6])]), 2e-5, 1e-6).suspicious
    assert not near_ties(torch.cat([margins, torch.full([9], 1e-3)]), 2e-4, 1e-6).suspicious


def test_an_audit_goes_on_where_the_scan_does_not_fit(llama, prompts):
    del llama.module.model.layers[1]
    result = sb.audit(llama, prompts[:2], ON, new_tokens=2, decode=0, budget=0.5, search_samples=1)
    assert result.scan is None and any("no list of blocks" in each for each in result.skipped)
