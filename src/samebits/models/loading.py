"""Turn a MODEL string, a module or a callable into a `Model`."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from samebits import ambient, progress
from samebits.errors import SamebitsError, UsageError, brief
from samebits.inputs.sample import InputSpec
from samebits.models import hf, hub
from samebits.models.copying import Function, casting_inputs
from samebits.models.exported_program import is_program, load_program
from samebits.models.importing import import_object
from samebits.models.model import Model
from samebits.models.onnx_graph.module import load_onnx
from samebits.models.quantised_parts import require_float
from samebits.models.sentence_embedding import is_sentence_transformer, steps_of

ModelLike = Model | Callable[..., Any] | str | os.PathLike[str]


def load_model(model: ModelLike, tokenizer: Any = None) -> Model:
    """Load a MODEL string once, to use it in several checks. Modules and callables are taken as they are.

    A Hugging Face module of your own takes prompts once it has its `tokenizer`.
    """
    if tokenizer is not None:
        return hf.with_tokenizer(load_model(model), tokenizer)
    if isinstance(model, str | os.PathLike):
        model = _loaded(os.fspath(model), _load)
    elif not isinstance(model, Model):
        model = _wrap(model)
    require_float(model.module, model.name, model.source)
    return model


def load_served(spec: str) -> Any:
    """What `python:call=` names: a Python object, or the module of a Hugging Face checkpoint."""
    if hf.is_checkpoint(spec):
        served = _loaded(spec, partial(hf.load_hf, served=True))
        # It may have been saved in another precision than the model.
        return casting_inputs(served.module, served.dtype)
    if ":" not in spec:
        raise UsageError(f"{spec!r} is nothing to call: write file.py:name, hf:ORG/NAME or a Hugging Face folder.")
    with ambient.seeded(0):
        return built(import_object(spec))


def _loaded(spec: str, load: Callable[[str], Model]) -> Model:
    # A fixed seed gives a randomly initialised model the same weights in every process.
    with progress.task(f"Loading {spec}"), ambient.seeded(0):
        try:
            return load(spec)
        except SamebitsError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot load {spec} ({brief(error)}): check its name and that it loads.") from None


def _load(spec: str) -> Model:
    if spec.startswith("timm:"):
        return hub.load_timm(spec)
    if hf.is_checkpoint(spec):
        return hf.load_hf(spec)
    if spec.lower().endswith(".onnx"):
        return load_onnx(spec)
    if is_program(spec):
        return replace(_wrap(load_program(spec)), name=spec, source=spec)
    if ":" not in spec:
        raise UsageError(
            f"{spec!r} is not a model: write file.py:name, package.module:name, timm:NAME, hf:ORG/NAME, "
            "or the path of an .onnx file or a Hugging Face folder."
        )
    found = built(import_object(spec))
    return replace(found if isinstance(found, Model) else _wrap(found), name=spec, source=spec)


def built(found: Any) -> Any:
    """What a class or a function without required parameters returns. Anything else is the thing itself."""
    if isinstance(found, nn.Module) or not (inspect.isfunction(found) or inspect.isclass(found)):
        return found
    parameters = inspect.signature(found).parameters.values()
    takes_inputs = any(each.default is each.empty for each in parameters)
    return found if takes_inputs and not inspect.isclass(found) else found()


def _wrap(model: object) -> Model:
    if not callable(model):
        raise UsageError(f"A {type(model).__name__} is not a model: give an nn.Module or a callable.")
    if is_sentence_transformer(model):
        whole: Any = model
        return hf.with_tokenizer(Model(whole[0].auto_model, type(model).__name__), whole.tokenizer, steps_of(whole))
    module = model if isinstance(model, nn.Module) else Function(model)
    first = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    channels = first.in_channels if isinstance(first, nn.Conv2d) and first.in_channels in (1, 3) else None
    return Model(module, getattr(model, "__name__", type(model).__name__), needs=InputSpec(channels))
