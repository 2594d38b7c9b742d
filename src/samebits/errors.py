"""The errors that samebits raises on purpose."""

import importlib
from collections.abc import Sequence
from types import ModuleType


class SamebitsError(Exception):
    """The check could not be made. The message is one sentence that says how to fix it."""


class UsageError(SamebitsError, ValueError):
    """The model, the inputs or a backend was named or shaped wrongly."""


class NotExact(UsageError):
    """The model uses an operator for which the exact arithmetic defines no bits."""


class TooClose(SamebitsError):
    """The guard met a sample on which another backend could give another answer."""


class CannotRun(SamebitsError):
    """A backend could not compile or convert the model, or ran something else in its place."""


class Crashed(SamebitsError):
    """A backend raised, died or hung while it ran the model."""


def brief(error: BaseException) -> str:
    """One line on the innermost explicit cause, since exporters wrap it in pages of advice."""
    while error.__cause__ is not None and not isinstance(error, SamebitsError):
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[:2])[:300].rstrip(".")
    return text if isinstance(error, SamebitsError) else f"{type(error).__name__}: {text}".rstrip(": ")


def install_hint(extra: str) -> str:
    return f"run pip install '.[{extra}]' in the samebits folder"


def optional_module(name: str, extra: str) -> ModuleType:
    """Import a package that belongs to one of the extras."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"This needs {name}, which did not import ({error}): {install_hint(extra)}.") from None


def printable(text: str) -> str:
    """Escape control characters, so that a file's name cannot steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def first_few(names: Sequence[str], most: int = 3) -> str:
    """Such as "a, b, c and 5 more"."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
