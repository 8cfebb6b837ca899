"""Make the objects that a config describes, in Hydra's form or in LightningCLI's."""

import functools
import pkgutil
import re
from typing import Any

from trainperf.errors import ConfigError

_SEVERAL = ("callbacks", "logger", "plugins")


def trainer_arguments(described: dict[str, Any], package: str) -> dict[str, Any]:
    """`package` is the copy of Lightning that the module comes from."""
    arguments = {}
    for key, value in described.items():
        # Hydra configs often give each callback a name, so that one can be overridden or set to null.
        if key in _SEVERAL and isinstance(value, dict) and not _is_object(value):
            value = [entry for entry in value.values() if entry is not None]
        arguments[key] = construct(value, f"recipe.trainer.{key}", package)
    return arguments


def _is_object(value: dict[str, Any]) -> bool:
    return "_target_" in value or "class_path" in value


def construct(value: Any, key: str, package: str = "lightning.pytorch") -> Any:
    """`key` says where the value is, for an error."""
    if isinstance(value, list):
        return [construct(item, key, package) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: construct(item, key, package) for name, item in value.items()}
    if not _is_object(fields):
        return fields
    path = fields.pop("_target_", None) or fields.pop("class_path")
    # Each copy of Lightning refuses the other's callbacks.
    path = re.sub(r"^(lightning\.pytorch|pytorch_lightning)(?=\.)", package, path)
    # LightningCLI lets its own classes go by their bare names.
    homes = [""] if "." in path else [f"{package}.{part}." for part in ("callbacks", "loggers", "plugins")]
    make = _find([home + path for home in homes], key)
    fields |= (fields.pop("init_args", None) or {}) | (fields.pop("dict_kwargs", None) or {})
    args, is_partial = fields.pop("_args_", ()), fields.pop("_partial_", False)
    fields = {name: item for name, item in fields.items() if name not in ("_convert_", "_recursive_")}
    try:
        return functools.partial(make, *args, **fields) if is_partial else make(*args, **fields)
    except TypeError as error:
        raise ConfigError(f"{key}: {path}: {error}.") from None


def _find(paths: list[str], key: str) -> Any:
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            problem = error
    raise ConfigError(f"{key}: {problem}. Name a class by its full path, as in lightning.pytorch.callbacks.Timer.")
