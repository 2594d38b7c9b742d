"""NNCF's quantisers, on OpenVINO. Its 8-bit weights saturate on CPUs without VNNI, which is then a true fault."""

from functools import partial

import nncf_files

from quantisers import Case
from quantisers.onnx_runtime import MEAN, SPREAD, distilbert, minilm, resnet


def static(nncf, model, feeds, change=lambda tensor: tensor, **settings):
    return nncf.quantize(model, dataset(nncf, feeds, change), **settings)


def smooth(nncf, model, feeds):
    return static(nncf, model, feeds, model_type=nncf.ModelType.TRANSFORMER)


def compressed(nncf, model, feeds, mode, **settings):
    data = dataset(nncf, feeds) if settings.keys() & {"awq", "scale_estimation"} else None
    return nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), dataset=data, **settings)


def dataset(nncf, feeds, change=lambda tensor: tensor):
    return nncf.Dataset([{name: change(tensor).numpy() for name, tensor in feed.items()} for feed in feeds])


WAYS = {
    "static": static,
    "SmoothQuant": smooth,
    "int8 weights": partial(compressed, mode="int8_asym"),
    "int4": partial(compressed, mode="int4_asym", group_size=64),
    "int4 AWQ": partial(compressed, mode="int4_sym", group_size=64, awq=True, scale_estimation=True),
    "static on pixels to 255": partial(static, change=lambda x: 255 * (x * SPREAD + MEAN)),
}


def quantised(subject, way):
    if not (file := subject.folder / f"{subject.name} NNCF {way}.xml").exists():
        nncf, library = nncf_files.load_nncf(), nncf_files.load_openvino()
        library.save_model(WAYS[way](nncf, library.convert_model(subject.onnx), subject.calibration), file)
    return file


def built(way, layer, mistake, subject):
    file = quantised(subject, way)
    return f"openvino:file={nncf_files.planted(file, layer, mistake) if mistake else file},threads=1"


def honest(subject, *ways):
    return [Case(subject, f"NNCF {way}", partial(built, way, None, None)) for way in ways]


def planted(subject, way, **layers):
    return [
        Case(subject, f"NNCF {way} with wrong {mistake}", partial(built, way, layer, mistake), layer)
        for mistake, layer in layers.items()
    ]


CASES = [
    *honest("resnet", "static"),
    *honest("minilm", "SmoothQuant", "int8 weights", "int4", "int4 AWQ"),
    *honest("distilbert", "SmoothQuant"),
    *planted("resnet", "static", scales=f"{resnet(2, 1, 1)}/WithoutBiases", bias=f"{resnet(3, 0, 2)}/WithoutBiases"),
    Case(
        "resnet", "NNCF static on pixels to 255", partial(built, "static on pixels to 255", None, None), "the input x"
    ),
    *planted("minilm", "SmoothQuant", scales=minilm(4, "output/dense")),
    *planted("minilm", "int4", groups=minilm(1, "intermediate/dense"), zero=minilm(3, "attention/self/query")),
    *planted("distilbert", "SmoothQuant", bias=distilbert(1, "ffn/lin1")),
]
