"""The `samebits` fixture and `--samebits-on`. pytest loads this in every run, so it imports PyTorch only on use."""

from typing import TYPE_CHECKING, Any

import pytest

import samebits as sb
from samebits.settings import read_settings

if TYPE_CHECKING:
    from samebits.comparison.results import Comparison

_ONLY_FOR_COMMANDS = ("budget", "fail_on")


class Checker:
    """`sb.compare` and `sb.assert_same`, with the project's settings. Calling it is `assert_same`.

    `--samebits-on` comes before a test's own `on`, and that before the settings.
    """

    def __init__(self, settings: dict[str, Any], on: list[str] | None) -> None:
        self._settings = {key: each for key, each in settings.items() if key not in _ONLY_FOR_COMMANDS}
        self._forced: dict[str, Any] = {"on": on} if on else {}

    def _options(self, on: Any, options: dict[str, Any]) -> dict[str, Any]:
        return self._settings | options | ({} if on is None else {"on": on}) | self._forced

    def compare(self, model: Any, inputs: object = None, on: Any = None, **options: Any) -> "Comparison":
        return sb.compare(model, inputs, **self._options(on, options))

    def assert_same(self, model: Any, inputs: object = None, on: Any = None, **options: Any) -> "Comparison":
        __tracebackhide__ = True
        return sb.assert_same(model, inputs, **self._options(on, options))

    __call__ = assert_same


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("samebits").addoption(
        "--samebits-on",
        action="append",
        metavar="BACKEND",
        help="A backend for the samebits fixture. Give the validated one first; one alone is compared with eager.",
    )


@pytest.fixture
def samebits(pytestconfig: pytest.Config) -> Checker:
    """Check that backends agree: `samebits.assert_same(model, inputs)`."""
    on = pytestconfig.getoption("samebits_on")
    return Checker(read_settings(pytestconfig.rootpath), ["eager", *on] if on and len(on) == 1 else on)
