"""Classes and their arguments as plain values, so that a checkpoint with them loads under `weights_only=True`."""

import functools
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from trainperf.errors import ConfigError, describe_error


def plain(value: Any) -> Any:
    """With dicts and lists in place of OmegaConf's containers."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value


def describe(made_by: Any, **arguments: Any) -> Any:
    """A class, a partial of one or a config as Hydra would write it: `{"_target_": "torch.optim.SGD", ...}`."""
    if made_by is None:
        return None
    if isinstance(made_by, functools.partial) and not made_by.args:
        return describe(made_by.func, **made_by.keywords | arguments)
    if isinstance(made_by, type):
        made_by = {"_target_": f"{made_by.__module__}.{made_by.__qualname__}"}
    if not isinstance(made_by, Mapping) or "_target_" not in made_by:
        raise ConfigError(f"{made_by!r} is not a class, a partial of one, or a config with a _target_.")
    return plain({**made_by, **arguments})


def class_and_arguments(description: Mapping[str, Any], base: type) -> tuple[Any, dict[str, Any]]:
    """Only a subclass of `base` is accepted, since the description may come from someone else's checkpoint."""
    path = description["_target_"]
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"_target_={path} cannot be imported. {describe_error(error)}.") from None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise ConfigError(f"_target_={path} is not a subclass of {base.__name__}.")
    return kind, {key: value for key, value in description.items() if not key.startswith("_")}
