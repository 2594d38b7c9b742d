"""Run the commands that the docs show, on small stand-ins for whatever they name that is large or must be fetched."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import soundfile
from PIL import Image

from samebits import demo
from samebits.execution.testbed import Testbed

ROOT = Path(__file__).parent.parent
STAND_INS = {
    r"onnxruntime:file=int8\.onnx": "onnxruntime:file=model.onnx",
    r"timm:\S+|MODEL": "samebits.demo:classifier",
    r"hf:\S*whisper\S*": "whisper",
    r"hf:cross-encoder\S+": "reranker",
    r"hf:\S+": "language-model",
    "INPUTS": "photos/",
    "FILE": "saved.run",
    "A": "eager",
    "B": "openblas",
    "inductor(.*)": r"openblas\1",
}
MODEL_PY = "from samebits.demo import classifier as build, classifier as net"


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text for marked, text in found if marked == language]


def commands(page):
    lines = "".join(blocks(page, "")).replace("\\\n", " ").splitlines()
    return [re.sub(r"\s{2,}[#a-z].*", "", line) for line in lines if line.startswith("samebits ")]


def furnish():
    """Put into the current folder the files that the docs speak of."""
    Path("photos").mkdir()
    for index, pixels in enumerate(np.load(demo.IMAGES)["images"][:2]):
        Image.fromarray(pixels[0]).save(f"photos/{index}.png")
    np.save("inputs.npy", np.load(demo.IMAGES)["images"][:2])
    Path("clips").mkdir()
    soundfile.write("clips/tone.wav", np.sin(np.arange(8000)), 16000)
    Path("model.py").write_text(MODEL_PY)
    Path("prompts.jsonl").write_text('{"prompt": "ok a"}\n')
    Path("pairs.jsonl").write_text('{"prompt": "ok", "text_pair": "a"}\n{"prompt": "ok", "text_pair": "ok a"}\n')
    Path("requests.txt").write_text("\n".join(f"ok {vowel} {other}" for vowel in "aeiou" for other in "bd"))
    Path("pyproject.toml").write_text("[tool.samebits]\nnew-tokens = 2")
    graph = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> net (float[N, 1, 28, 28] x) => (float[N, 128] y) '
        "{ flat = Flatten(x) y = Gemm<transB = 1>(flat, w) }"
    )
    weight = demo.classifier().module[1].weight.detach().numpy()
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(graph, "model.onnx")


def run_documented(lines, command, monkeypatch):
    """Each must make its check. Returns the last one's exit code and output."""
    furnish()
    # Child processes have tests of their own, and each takes seconds to start.
    monkeypatch.setattr(Testbed, "start_child", lambda *_: None)
    for line in lines:
        words = shlex.split(line)[1:]
        for pattern, stand_in in STAND_INS.items():
            words = [found.expand(stand_in) if (found := re.fullmatch(pattern, word)) else word for word in words]
        words += {"audit": ["--budget", "1"], "harden": ["--budget", "0.1"]}.get(words[0], [])
        if words[0] == "scan":
            words = [str(demo.IMAGES) if word == "photos/" else word for word in words]
        if words[0] == "study":
            assert all(word in command(*words[:2], "--help")[1] for word in words if word.startswith("--")), line
            tasks = ["language-model", "."] * (words[1] == "backdoors")
            Path("task.train.jsonl").touch()
            words = [*words[:2], *tasks, "--quick", "--show"]
        code, out, err = command(*words)
        assert code in (0, 1), f"{line}\n{out}\n{err}"
    return code, out
