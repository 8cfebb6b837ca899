"""From the keys of a config to a recipe's module and data."""

from collections.abc import Mapping
from typing import Any

import yaml

from trainperf.errors import ConfigError, did_you_mean
from trainperf.recipes.hparams import plain
from trainperf.records.trial import Recipe
from trainperf.settings_file import conf_folder
from trainperf.worker.targets.arguments import construct
from trainperf.worker.targets.function import call_recipe


def create_module(
    target: str | None,
    data: Any = None,
    *,
    name: str = "",
    args: Mapping[str, Any] | None = None,
    metric: Any = None,
    goal: Any = None,
    blocks: Any = None,
    trainer: Any = None,
    **keys: Any,
) -> Any:
    """The `_target_` of every recipe. It calls `target` with the recipe's own keys, and returns the LightningModule.

    `metric`, `goal`, `blocks` and `trainer` are for trainperf's commands, and are not passed on.
    """
    if not target:
        raise ConfigError("recipe=custom needs the function that builds your model: recipe.target=train.py:build.")
    arguments = plain({**keys, **(args or {})}) | ({} if name == "custom" or data is None else {"data": plain(data)})
    built = call_recipe(Recipe(name=name, target=target, args=arguments))
    return built[0] if isinstance(built, tuple | list) else built


def create_data(data: Any, default: str = "digits", kind: Any = object) -> Any:
    """A DataModule, from the keys of an option of the data group, from None for `default`, or as it is."""
    made = data
    if data is None or isinstance(data, Mapping):
        keys = plain(data or {})
        if "_target_" not in keys:
            keys["_target_"] = _target_of(keys.setdefault("name", default))
        made = construct(keys, "data")
    if not isinstance(made, kind):
        raise wrong_kind(data, default)
    return made


def wrong_kind(data: Any, default: str) -> ConfigError:
    name = data.get("name") or data.get("_target_") if isinstance(data, Mapping) else type(data).__name__
    return ConfigError(f"This recipe cannot train on data={name}. Use data={default}, or other data of that kind.")


def _target_of(name: str) -> str:
    files = {file.stem: file for file in sorted(conf_folder().glob("data/*.yaml"))}
    if name not in files:
        raise ConfigError(
            f"data={name} has no _target_, and is not one of {', '.join(files)}.{did_you_mean(name, files)}"
        )
    return yaml.safe_load(files[name].read_bytes())["_target_"]
