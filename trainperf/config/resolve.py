"""Resolve the interpolations of a config that Hydra has composed."""

import copy
import os
from dataclasses import dataclass, field
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, flag_override

from trainperf._utils import interpolation
from trainperf.errors import error_at
from trainperf.settings import DEFAULTS


@dataclass
class Origins:
    """Which keys of a config the user set, and where."""

    choices: dict[str, Any]  # the option of each group
    user_keys: set[str] = field(default_factory=set)  # set even to null; a group's name counts if an option is chosen
    places: dict[str, str] = field(default_factory=dict)  # the file and line, unless an override came after it
    required: set[str] = field(default_factory=set)  # `???` in a file, which OmegaConf would fill with our default


def to_plain(config: Any) -> dict[str, Any]:
    """With interpolations as they are written."""
    content: Any = OmegaConf.to_container(config, enum_to_str=True)
    return content


def unresolved_job(config: DictConfig) -> dict[str, Any]:
    keys: Any = [key for key in config if key != "hydra"]
    return to_plain(OmegaConf.masked_copy(config, keys))


def unset_settings(content: dict[str, Any]) -> dict[str, Any]:
    """The settings that were not given, at their defaults."""
    return {key: default for key, default in DEFAULTS.items() if key in content and content[key] is None}


def begin_job(config: DictConfig, number: int, in_sweep: bool, cache: dict[str, Any]) -> None:
    """Fill in what Hydra does when it starts a job, for `${hydra:...}` to read."""
    OmegaConf.set_cache(config, cache)
    hydra = config.hydra
    hydra.job.num, hydra.job.id = number, str(number)
    HydraConfig.instance().set_config(config)
    keys = ("hydra.sweep.dir", "hydra.sweep.subdir") if in_sweep else ("hydra.run.dir",)
    with interpolation.omegaconf_limits():
        parts = [str(OmegaConf.select(config, key, throw_on_resolution_failure=False)) for key in keys]
    with flag_override(hydra, "readonly", False):
        hydra.runtime.output_dir = os.path.abspath(os.path.join(*parts))
    HydraConfig.instance().set_config(config)


def resolved_job(config: DictConfig, origins: Origins, cache: dict[str, Any]) -> dict[str, Any]:
    """`cache` is that of OmegaConf's resolvers. A sweep shares one, so that `${now:...}` has one value throughout."""
    for key in origins.required - origins.user_keys:
        raise error_at(origins.places, key, interpolation.needs_value(key))
    job = unresolved_job(config)
    config = copy.deepcopy(config)
    OmegaConf.set_cache(config, cache)
    config.update(unset := unset_settings(job))  # `${precision}` reads the default of a setting that was not given
    job = interpolation.resolve(config, list(job), origins.places)
    cache.update(OmegaConf.get_cache(config))
    return job | dict.fromkeys(unset)


def resolved_hydra(config: DictConfig) -> dict[str, Any]:
    return interpolation.resolve(config, ["hydra"], {}, allow_missing=True)["hydra"]
