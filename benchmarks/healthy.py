"""Healthy models must give `rounding`: python benchmarks/healthy.py IMAGE_FOLDER [MODEL...]"""

import sys
import time

import transformers

import samebits as sb

SENTENCES = [
    "A warm, funny film that earns its ending.",
    "Two hours I will not get back.",
    "The train to the coast leaves at nine, and the platform is announced shortly before.",
    "Fine.",
]
PAIRS = [("eager", "inductor"), ("eager", "onnxruntime"), ("eager:dtype=bf16", "inductor:dtype=bf16")]


def text_model(kind, name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    return kind.from_pretrained(name).eval(), dict(tokens)


def main(images, names):
    models = {
        "resnet18": lambda: (sb.load_model("timm:resnet18.a1_in1k"), images),
        "vit": lambda: (sb.load_model("hf:google/vit-base-patch16-224"), images),
        "distilbert": lambda: text_model(
            transformers.AutoModelForSequenceClassification,
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ),
        "minilm": lambda: text_model(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    }
    alarms = 0
    for name in names or models:
        model, inputs = models[name]()
        for pair in PAIRS:
            start = time.perf_counter()
            result = sb.compare(model, inputs, on=pair, limit=4)
            alarms += result.verdict != "rounding"
            print(f"{name} ({time.perf_counter() - start:.0f} s): {result.pairs[0].summary}", flush=True)
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
