"""Are honest quantisations cleared, and are planted mistakes found and traced to their layer?

    python benchmarks/quantisation.py PHOTOS TEXTS.jsonl FOLDER [WORD ...]

Each file in quantisers/ gives the cases of one tool. FOLDER keeps the quantised files and each case's result, so
delete a result to run its case again. With WORDs, only the cases whose names hold one of them run.
"""

import importlib
import json
import pkgutil
import sys
import time
from pathlib import Path

import quantisers
from quantisers import Subject

import samebits as sb

MODELS = {
    "resnet": "timm:resnet18.a1_in1k",
    "minilm": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "smollm2": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
}
SAMPLES = {"resnet": 8, "minilm": 8, "distilbert": 8, "smollm2": 4}


def run(case, subject):
    backend, started = case.build(subject), time.process_time()
    result = sb.compare(
        subject.model, subject.inputs, ["eager", backend], limit=SAMPLES[subject.name], new_tokens=4, decode=1
    )
    side = result.sides[1]
    return {
        "verdict": result.verdict,
        "summary": result.pairs[0].summary,
        "questions": {question: answer.status for question, answer in side.questions.items()},
        "causes": [[cause.name, cause.where] for cause in result.causes],
        "seconds": round(time.process_time() - started, 1),
    }


def is_traced(case, result):
    """Every cause in the weights names the layer, or if there is none, the first cause does."""
    places = [where for name, where in result["causes"] if name == "weights"] or [w for _, w in result["causes"][:1]]
    return bool(places) and all(case.layer in where for where in places)


def main(photos, texts, folder, *words):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    inputs = {name: Path(photos if name == "resnet" else texts) for name in MODELS}
    subjects = {name: Subject(name, source, inputs[name], folder) for name, source in MODELS.items()}
    tools = [importlib.import_module(f"quantisers.{tool.name}") for tool in pkgutil.iter_modules(quantisers.__path__)]
    cases, results = [case for tool in tools for case in tool.CASES], {}
    for case in sorted(cases, key=lambda case: list(MODELS).index(case.subject)):
        file = folder / f"{case.title}.json"
        if not file.exists() and (not words or any(word in case.title for word in words)):
            file.write_text(json.dumps(run(case, subjects[case.subject])))
        if file.exists():
            result = results[case] = json.loads(file.read_text())
            traced = "" if case.layer is None else " traced" if is_traced(case, result) else " NOT TRACED"
            print(f"{case.title}: {result['verdict']}{traced}", flush=True)
            if result["verdict"] != ("quantisation" if case.layer is None else "fault"):
                print(f"    {result['summary']}")
    honest = [result for case, result in results.items() if case.layer is None]
    planted = {case: result for case, result in results.items() if case.layer is not None}
    verdicts = [result["verdict"] for result in honest]
    print(f"{len(results)} of {len(cases)} cases have run.")
    print(f"Honest: {len(honest)}. Faults: {verdicts.count('fault')}. Inconclusive: {verdicts.count('inconclusive')}.")
    caught = sum(result["verdict"] == "fault" for result in planted.values())
    traced = sum(is_traced(case, result) for case, result in planted.items())
    print(f"Mistakes: {len(planted)}. Faults: {caught}. Traced to their layer: {traced}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
