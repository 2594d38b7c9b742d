"""One hash under every setting: python benchmarks/exact_hashes.py DATA CIFAR_WEIGHTS MODEL [SETTING...]

Each line is the hash of the first three samples' outputs. Settings that are read at start-up get a new process.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
from real_models import with_examples
from safetensors.torch import load_file, save_file

import samebits as sb
from samebits.defences.examples import plainly
from samebits.inputs.call import join
from samebits.tasks.prompting import Generate, Score

AT_START = ["ATEN_CPU_CAPABILITY=default", "ATEN_CPU_CAPABILITY=avx2", "ONEDNN_MAX_CPU_ISA=AVX2"]
AT_START += ["ATEN_CPU_CAPABILITY=avx512"] * bool(torch.cpu.get_capabilities().get("avx512_f"))
BACKENDS = ["eager:threads=2,batch=16", "eager:threads=1,batch=3", "eager:threads=2,batch=1", "inductor"]


def main(data, weights, name, *settings):
    model, examples = with_examples(name, data, weights, 16)
    sixteen = examples[0].call
    if model.text:
        longest = max(each.call.kwargs["prompts"].shape[1] for each in examples)
        sixteen = join([padded(each.call, longest) for each in examples])
    if "INPUTS" in os.environ:
        # Resizing a photograph depends on the instruction set too, so the first process's inputs are used.
        given, own = load_file(os.environ["INPUTS"]), sb.output_hash(sixteen.tensors)
        sixteen = sixteen.with_tensors(given[each] for each in sixteen.tensors)
        print("preprocessing gives the same inputs here:", own == sb.output_hash(sixteen.tensors))

    def show(backend, kernel="int16"):
        call = sixteen if "batch=16" in backend else sixteen.take(slice(3))
        output = sb.run(replace(model, module=sb.exact(model, kernel)), call, on=backend)
        output = output if isinstance(output, torch.Tensor) else output.logits
        print(name, sb.output_hash(output[:3])[:16], backend, kernel, os.environ.get("SETTING", ""), flush=True)

    for setting in settings or [*BACKENDS, *["onnxruntime"] * (name in ("fashion", "cifar")), "kernels", *AT_START]:
        if setting in AT_START:
            with tempfile.NamedTemporaryFile() as file:
                save_file({name: each.contiguous() for name, each in sixteen.tensors.items()}, file.name)
                variables = dict([setting.split("=")], SETTING=setting, INPUTS=file.name)
                command = [sys.executable, __file__, data, weights, name, "kernels"]
                subprocess.run(command, env=os.environ | variables, check=True)
        elif setting == "kernels":
            show("eager")
            show("eager", "float64")
        else:
            show(setting)
    if name == "smollm2" and not settings:
        call, exact = sixteen.take(slice(3)), sb.exact(model)
        prompts = {key: call.kwargs[key] for key in ("prompts", "lengths")}
        decoded = plainly(exact, sb.Call((), {"procedure": Generate.of(model.text, 16, True), **prompts}))
        whole = plainly(exact, sb.Call((), {"procedure": Score.of(model.text), "tokens": decoded["tokens"], **prompts}))
        print("cached decoding equals one pass:", sb.output_hash(whole) == sb.output_hash(decoded["logits"]))


def padded(call, length):
    prompts = call.kwargs["prompts"]
    return sb.Call((), call.kwargs | {"prompts": torch.nn.functional.pad(prompts, (0, length - prompts.shape[1]))})


if __name__ == "__main__":
    main(*sys.argv[1:])
