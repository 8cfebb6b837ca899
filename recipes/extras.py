"""One-line errors for what a recipe needs from outside: an optional library, or published weights."""

import contextlib
import importlib
from collections.abc import Iterator
from importlib import metadata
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


def require_torchvision() -> Any:
    """An environment that had torch without it does not get it with trainperf, as pip would replace that torch."""
    try:
        return importlib.import_module("torchvision")
    except ModuleNotFoundError:
        command = f"pip install torchvision torch=={metadata.version('torch')}"
        raise ConfigError(f"This recipe needs torchvision, which is not installed: {command}") from None


@contextlib.contextmanager
def downloading(model: str, advice: str = "Check the name and the connection.") -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"recipe.model={model} could not be loaded. {advice} {describe_error(error)}.") from None
