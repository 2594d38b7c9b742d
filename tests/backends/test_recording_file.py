"""A recording is untrusted: whatever is in it, the result is a comparison or one clear error."""

import contextlib
import json
import random
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import samebits as sb
from samebits.backends.backend import RUNNERS

VALUES = [None, True, -1, 0, 1, 3, 2**40, 2**70, 0.5, "nan", "", "tensors/0", "tensors/3", "bool", "int64", "bf16"]
VALUES += [[], [0], [1, 0], [2**31, 0], {}, {"tuple": []}, {"value": 1}, "score", "int8"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    torch.manual_seed(0)
    model, file = nn.Linear(12, 3), tmp_path_factory.mktemp("recording") / "whole.run"
    sb.record(model, torch.randn(3, 12), "eager", file, probes=1)
    return model, file


def rewritten(file, target, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            content = old.read(name)
            if name == "samebits.json":
                change(manifest := json.loads(content))
                content = json.dumps(manifest)
            new.writestr(name, content)
    return f"recorded:file={target}"


def test_a_cut_file_is_named(made, tmp_path):
    content = made[1].read_bytes()
    for length in (0, 3, 64, len(content) // 2, len(content) - 1):
        (file := tmp_path / "cut.run").write_bytes(content[:length])
        with pytest.raises(sb.UsageError, match="not a whole recording"):
            sb.compare(made[0], None, ["eager", f"recorded:file={file}"])
    with pytest.raises(sb.UsageError, match="not a whole recording"):
        sb.compare(made[0], file, ["eager", "eager"])


def test_a_later_format_and_a_compressed_file_are_refused(made, tmp_path):
    with pytest.raises(sb.UsageError, match="upgrade samebits"):
        sb.compare(None, None, [rewritten(made[1], tmp_path / "a.run", lambda manifest: manifest.update(format=2))] * 2)
    with pytest.raises(sb.UsageError, match="compressed"):
        sb.compare(None, None, [rewritten(made[1], tmp_path / "a.run", id, zipfile.ZIP_DEFLATED)] * 2)


def test_a_changed_byte_is_an_error_or_changes_nothing(made, tmp_path):
    rng, content, file = random.Random(0), made[1].read_bytes(), tmp_path / "changed.run"
    on, refused = [f"recorded:file={made[1]}", f"recorded:file={file}"], 0
    for _ in range(300):
        changed = bytearray(content)
        changed[rng.randrange(len(changed))] ^= 1 << rng.randrange(8)
        file.write_bytes(changed)
        try:
            assert sb.compare(None, None, on).verdict == "identical"
        except sb.UsageError as error:
            refused += "changed.run" in str(error)
    assert refused > 150


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@pytest.mark.parametrize("seed", range(6))
def test_a_forged_manifest_gives_only_clean_errors(made, tmp_path, seed, rounds=100):
    rng, (model, whole) = random.Random(seed), made
    if seed % 6 > 3:
        whole = Path(__file__).parent.parent / "stored/format-1-prompts.run"

    def forge(manifest):
        node, key = rng.choice([each for each in slots(manifest) if each[0] is not manifest["environment"]])
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(VALUES)

    for _ in range(rounds):
        forged = rewritten(whole, tmp_path / "forged.run", forge)
        on = [[forged, "eager"], [forged, f"recorded:file={whole}"], [f"recorded:file={whole}", forged]][seed % 3]
        with contextlib.suppress(sb.UsageError):
            result = sb.compare(None if seed % 3 else model, None, on)
            json.dumps([result.to_dict(), str(result)], allow_nan=False)


WORDS = [*RUNNERS, *{key for runner in RUNNERS.values() for key in runner.accepts}]
PIECES = st.sampled_from([*sorted(WORDS), *":=, ~/\0", "cuda:", "f32", "on", "1", "²", "9" * 5000, __file__])
OPTIONS = st.lists(
    st.tuples(st.sampled_from(sorted(WORDS)), st.lists(PIECES | st.text(max_size=3), max_size=2)), max_size=3
)
SPECS = st.builds(
    lambda name, options: f"{name}:" + ",".join(f"{key}={''.join(value)}" for key, value in options),
    st.sampled_from(list(RUNNERS)),
    OPTIONS,
)


@settings(max_examples=500)
@given(SPECS | st.lists(PIECES | st.text(max_size=4), max_size=8).map("".join))
def test_any_backend_string_gives_a_backend_or_a_clean_error(spec):
    with contextlib.suppress(sb.UsageError):
        assert sb.Backend.parse(spec).runner in RUNNERS.values()
