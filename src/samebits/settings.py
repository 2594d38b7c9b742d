"""A project's own defaults, in `[tool.samebits]` of its pyproject.toml. Importing this does not import PyTorch."""

import difflib
import os
import stat
import tomllib
from pathlib import Path
from typing import Any

from samebits.errors import UsageError

_NUMBER = (int, float)
KINDS: dict[str, tuple[type, ...]] = {
    "on": (list,),
    "answer": (str,),
    "limit": (int,),
    "seed": (int,),
    "new-tokens": (int,),
    "decode": (int, str),
    "timeout": _NUMBER,
    "budget": _NUMBER,
    "max-flip-rate": _NUMBER,
    "max-kl": _NUMBER,
    "max-accuracy-drop": _NUMBER,
    "fail-on": (list, str),
}
_REPOSITORY_MARKS = (".git", ".hg", ".jj", ".svn")
_WORDS = {list: "a list of strings", str: "a string", int: "a whole number", float: "a decimal one"}


def repository_root(folder: Path) -> Path | None:
    places = (folder, *folder.parents)
    return next((place for place in places if any((place / mark).exists() for mark in _REPOSITORY_MARKS)), None)


def settings_file(folder: Path) -> Path | None:
    """The nearest pyproject.toml from `folder` up to its repository's root. Settings can name code to run."""
    root = repository_root(folder)
    for place in (folder, *folder.parents):
        if (file := place / "pyproject.toml").is_file():
            return file if root or place == folder or _is_private(file) else None
        if place == root:
            break
    return None


def _is_private(file: Path) -> bool:
    """Whether it is this user's, in a folder to which not everyone may write."""
    return file.stat().st_uid == os.getuid() and not file.parent.stat().st_mode & stat.S_IWOTH


def read_settings(folder: Path) -> dict[str, Any]:
    """The project's settings, under the names of the functions' parameters."""
    file = settings_file(folder)
    if file is None:
        return {}
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
        tables = [each for name, each in tools.items() if name.lower() == "samebits"]
        given = [pair for table in tables for pair in table.items()]
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise UsageError(f"Cannot read the settings in {file} ({error}): correct its TOML.") from None
    settings = {}
    for key, value in given:
        if (name := key.lower().replace("_", "-")) not in KINDS:
            close = difflib.get_close_matches(name, KINDS, 1)
            advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(KINDS)}."
            raise UsageError(f"[tool.samebits] in {file} has no setting {key!r}: {advice}")
        if type(value) not in KINDS[name] or (isinstance(value, list) and any(type(each) is not str for each in value)):
            kinds = " or ".join(_WORDS[each] for each in KINDS[name])
            raise UsageError(f"{key} in [tool.samebits] of {file} cannot be {value!r:.60}: write {kinds}.")
        if (parameter := name.replace("-", "_")) in settings:
            raise UsageError(f"[tool.samebits] in {file} sets {name} twice: keep one.")
        if name == "fail-on" and isinstance(value, list):
            value = ",".join(value or ["none"])
        settings[parameter] = value
    return settings
