"""Inspect a user's ONNX file before a runtime opens it."""

import torch

from samebits import floats
from samebits.backends.options import Options
from samebits.models.onnx_graph.reading import DTYPES, is_quantised, messages, read_model


def check_file(options: Options, asked: torch.dtype) -> str | None:
    """Refuse weights outside the file's folder. Returns the remedies if the file has less precision than asked."""
    if options.get("is_model"):
        # It was checked when it was loaded, and whatever precision it has is the one asked for.
        return None
    model = read_model(options["file"])
    kinds = (DTYPES.get(each.data_type) for each in messages(model, "TensorProto") if len(each.dims) > 1)
    half = next((each for each in kinds if each in (torch.float16, torch.bfloat16)), None)
    lowest = torch.int8 if is_quantised(model) else half
    if lowest is None or asked in floats.QUANTISED.values():
        return None
    if lowest != torch.int8 and floats.epsilon(lowest) <= floats.epsilon(asked):
        return None
    return (
        f"{floats.dtype_name(lowest)} in place of {floats.dtype_name(asked)}: raise it by exporting again, "
        f"or declare it with dtype={floats.dtype_option(lowest)}."
    )
