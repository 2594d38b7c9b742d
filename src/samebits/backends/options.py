"""Parsers for the values in `name:option=value`. Each raises ValueError with what it expects."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from samebits.floats import DTYPES, QUANTISED, dtype_name

Parser = Callable[[str], Any]
Options = dict[str, Any]
ISAS = ("default", "avx2", "avx512")


def choice(*names: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(" or ".join(names))
        return text.lower()

    return parse


def switch(text: str) -> bool:
    if text.lower() not in ("on", "off", "true", "false"):
        raise ValueError("on or off")
    return text.lower() in ("on", "true")


def count(most: int) -> Parser:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= most):
            raise ValueError(f"a whole number from 1 to {most}")
        return int(text)

    return parse


def dtype(text: str) -> torch.dtype:
    known = DTYPES | QUANTISED
    spellings = known | {dtype_name(kind): kind for kind in known.values()} | {"qint8": torch.int8}
    if text.lower() not in spellings:
        raise ValueError(" or ".join(known))
    return spellings[text.lower()]


def device(text: str) -> torch.device:
    kind, _, index = text.lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not (index.isdecimal() and len(index) < 3)):
        raise ValueError("cpu, cuda or cuda:N")
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def file(text: str) -> Path:
    try:
        if (path := Path(text).expanduser()).is_file():
            return path
    except (OSError, RuntimeError, ValueError):
        pass
    raise ValueError("the path of a file that exists")


def resource(text: str) -> str:
    if not text or text in ("CPU", "memory", "object_store_memory"):
        raise ValueError("the name of a resource that some Ray nodes have, such as GPU")
    return text


FOR_PROMPTS: dict[str, Parser] = {
    "padding": choice("left", "right"),
    "cache": switch,
    "neighbours": choice("own", "noise"),
}
COMMON: dict[str, Parser] = {
    "dtype": dtype,
    "device": device,
    "batch": count(65536),
    "threads": count(1024),
    "resource": resource,
    "attention": choice("eager", "sdpa", "flex_attention", "flash_attention_2"),
    **FOR_PROMPTS,
}
