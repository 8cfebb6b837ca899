"""One-line errors for what a recipe needs from outside: an optional library, or published weights."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from trainperf.errors import ConfigError, describe_error


def require(library: str, extra: str) -> Any:
    """Import a library that trainperf's `extra` installs."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library.partition(".")[0]:
            raise
        raise ConfigError(
            f'This recipe needs {error.name}, which is not installed: pip install ".[{extra}]" in the checkout.'
        ) from None


@contextlib.contextmanager
def downloading(model: str, advice: str = "Check the name and the connection.") -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"recipe.model={model} could not be loaded. {advice} {describe_error(error)}.") from None
