"""From a config that Hydra has composed to a Trial."""

import copy
import os
from dataclasses import dataclass, field
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainperf.config import schema, unused
from trainperf.errors import ConfigError
from trainperf.records.trial import Trial
from trainperf.settings import DEFAULTS


@dataclass
class Origins:
    """Which keys of a config the user set, and where."""

    named: set[str]  # in an override or a file, even to null; a group's name stands for the choice of an option
    places: dict[str, str]  # the file and line, unless an override came after it
    choices: dict[str, Any]  # the option of each group
    required: set[str] = field(default_factory=set)  # `???` in a file, which OmegaConf lets a default answer

    def error(self, key: str, message: str) -> ConfigError:
        return ConfigError(f"{self.places[key]}: {message}" if key in self.places else message)


def unresolved(config: DictConfig) -> dict[str, Any]:
    """Without Hydra's own keys."""
    content: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, [k for k in config if k != "hydra"]))  # type: ignore[misc]
    return content


def check_keys(content: dict[str, Any], origins: Origins, command: list[str] | None) -> None:
    """All that can be refused before interpolations are resolved."""
    for key in sorted(origins.named) if command else ():
        try:
            unused.refuse_with_command(key)
        except ConfigError as error:
            raise origins.error(key, str(error)) from None
    schema.check_values(content, origins.places)
    for key, reason in unused.refused(content, origins.named, origins.choices):
        raise origins.error(key, reason)


def begin_job(config: DictConfig, number: int, in_sweep: bool, cache: dict[str, Any]) -> None:
    """Fill in what Hydra does when it starts a job, for `${hydra:...}` to read."""
    OmegaConf.set_cache(config, cache)
    hydra = config.hydra
    hydra.job.num, hydra.job.id = number, str(number)
    HydraConfig.instance().set_config(config)
    keys = ("hydra.sweep.dir", "hydra.sweep.subdir") if in_sweep else ("hydra.run.dir",)
    parts = [str(OmegaConf.select(config, key, throw_on_resolution_failure=False)) for key in keys]
    with flag_override(hydra, "readonly", False):
        hydra.runtime.output_dir = os.path.abspath(os.path.join(*parts))
    HydraConfig.instance().set_config(config)


def absent_settings(content: dict[str, Any]) -> list[str]:
    return [key for key in DEFAULTS if key in content and content[key] is None]


def resolved(config: DictConfig, origins: Origins, cache: dict[str, Any]) -> dict[str, Any]:
    """`cache` is that of OmegaConf's resolvers, and is added to. With one for a sweep, `${now:...}` has one value."""
    for key in origins.required - origins.named:
        raise origins.error(key, _needs_value(key))
    absent = absent_settings(unresolved(config))
    config = copy.deepcopy(config)
    OmegaConf.set_cache(config, cache)
    # `${precision}` reads the default of a setting that was not given.
    config.update({key: DEFAULTS[key] for key in absent})
    content = {}
    for key in (str(key) for key in config if key != "hydra"):
        try:
            value = config[key]
            is_nested = OmegaConf.is_config(value)
            content[key] = OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if is_nested else value
        except (OmegaConfBaseException, RecursionError) as error:
            failed = getattr(error, "full_key", None) or key
            if isinstance(error, MissingMandatoryValue):
                raise origins.error(failed, _needs_value(failed)) from None
            raise origins.error(failed, f"Cannot resolve {failed}: {str(error).splitlines()[0]}") from None
    cache.update(OmegaConf.get_cache(config))
    return content | dict.fromkeys(absent)


def _needs_value(key: str) -> str:
    return f"{key} is ???, so it needs a value: {key}=..."


def trial_of(content: dict[str, Any], origins: Origins, command: list[str] | None) -> Trial:
    """`content` is resolved."""
    schema.check_values(content, origins.places)
    return schema.to_trial(content, command)
