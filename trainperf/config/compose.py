"""Compose the config of each trial with Hydra, from its groups, the user's files and the overrides."""

import contextlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig

from trainperf._utils import interpolation
from trainperf._utils.values import parse_key
from trainperf._utils.yaml_file import leaves
from trainperf.config import overrides as grammar
from trainperf.config import resolve, schema, unused_keys
from trainperf.config.hydra_internals import TOO_MANY_CONFIGS, HydraApp
from trainperf.config.resolve import Origins
from trainperf.config.user_configs import UserConfigs, UserConfigSource
from trainperf.errors import ConfigError, TrainperfError, did_you_mean
from trainperf.records import nodes
from trainperf.records.trial import Trial, labels
from trainperf.records.trial import overrides as as_overrides
from trainperf.tracking.secrets import hide

# Any interpolation but those by which a recipe takes its optimizer and scheduler.
_VARYING = re.compile(r"\$\{(?!oc\.select:(optimizer|scheduler),null\})")
# Our defaults list has these groups already, so Hydra would refuse to add them.
_LISTED_AS_NULL = re.compile(r"^\+(?=(optimizer|scheduler)=)")


@dataclass
class HydraJob:
    """One trial of a sweep, with the overrides that tell it from the others."""

    trial: Trial
    varied: dict[str, str]

    @property
    def label(self) -> str:
        return as_overrides(hide(self.varied)) or labels([self.trial.config()])[0]

    @property
    def is_first_node(self) -> bool:
        return self.trial.settings.num_nodes == 1 or nodes.node_rank() == 0


class Composer:
    def __init__(
        self,
        config_dir: str | None,
        config_name: str | None,
        command: list[str] | None = None,
        config_path: str | None = None,
    ) -> None:
        self.command, self._has_config_dir = command, bool(config_dir or config_path)
        self._user_configs = UserConfigSource.current = UserConfigs(config_dir, config_name, config_path)
        Plugins.instance().register(UserConfigSource)
        sources = [f"{UserConfigSource.scheme()}://{folder.resolve()}" for folder in self._user_configs.folders]
        self.hydra = HydraApp(self._user_configs.primary_name, schema.CONF, sources)
        self._parser = OverridesParser.create(self.hydra.config_loader)
        self.resolver_cache: dict[str, Any] = defaultdict(dict)
        # `sweep` fills in the rest.
        self.overrides: list[Override] = []
        self.hydra_config = DictConfig({})  # the `hydra` part of the first trial's config
        self.fixed_keys: set[str] = set()  # of the overrides that have one value
        self.user_keys: set[str] = set()  # in the user's files and overrides, even those set to null
        self.environment: dict[str, str] = {}
        self.optimized_metrics: list[str] | None = None
        self.has_sweeper = self.has_launcher = self.reads_hydra = False

    def parse(self, words: list[str]) -> list[Override]:
        """The overrides, checked and spelled as Hydra needs them."""
        words = [_LISTED_AS_NULL.sub("", word) for word in words]
        parsed = [grammar.parse(self._parser, grammar.sweeper_param(word) or word) for word in words]
        search_path = [o.input_line or "" for o in parsed if o.key_or_group == "hydra.searchpath"]
        with self._explaining_errors():
            choices = [o for o in parsed if self._check(o, self.hydra.options(o.key_or_group, search_path), parsed)]
            earlier = search_path + [grammar.first_of(o) for o in choices if o.is_add()]
            for override in (o for o in choices if not o.is_add() and not o.is_delete()):
                added = self._add_unless_listed(override, earlier)
                parsed[parsed.index(override)] = added
                earlier.append(grammar.first_of(added))
        return parsed

    def _check(self, override: Override, options: list[str], overrides: list[Override]) -> bool:
        """Returns whether the override chooses among a group's options."""
        key = override.key_or_group
        if self.command:
            unused_keys.check_allowed_with_command(key, {})
        grammar.check_sweep(override)
        if options and key in schema.TOP_LEVEL and self._sets_the_key(override, options):
            if sum(other.key_or_group == key for other in overrides) > 1:
                raise ConfigError(f"{key} is both a key and a group. Give one of the two in a config file.")
            self._user_configs.plain_keys.add(key)
        elif options:
            clash = f" A folder makes {key} a group. For the key, write ++{key}=..." if key in schema.TOP_LEVEL else ""
            grammar.check_options(override, options, clash)
            return True
        grammar.check_values(override)
        return False

    def _sets_the_key(self, override: Override, options: list[str]) -> bool:
        """For a key that shares its name with a folder of the user's, as `experiment` often does."""
        key = override.key_or_group
        if override.is_force_add():
            return True
        if self._has_config_dir or override.is_add() or any(str(v) in options for v in grammar.values_of(override)):
            return False
        warnings.warn(f"The folder {key} has no such config, so {key}= sets the key of that name.", stacklevel=2)
        return True

    def _add_unless_listed(self, override: Override, earlier: list[str]) -> Override:
        """`experiment=big` means `+experiment=big` where no defaults list has that group."""
        if override.key_or_group in schema.GROUPS or override.is_hydra_override():
            return override
        if override.get_key_element() in self.hydra.defaults_list(earlier).overrides.known_choices:
            return override
        return grammar.parse(self._parser, f"+{override.input_line}")

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self._explaining_errors(overrides):
            return self.hydra.compose(overrides, mode)

    def origins(self, config: DictConfig, overrides: list[str]) -> Origins:
        origins = Origins(resolve.to_plain(config.hydra.runtime.choices))
        sources = config.hydra.runtime.config_sources
        more = [Path(s.path) for s in sources if s.provider.startswith("hydra.searchpath") and s.schema == "file"]
        for default in self.hydra.defaults_list(overrides).defaults if self._user_configs.folders or more else ():
            if loaded := self._user_configs.load(default.config_path or "", more):
                prefix = f"{default.package}." if default.package else ""
                origins.places |= {prefix + key: place for key, place in loaded.file.places.items()} | loaded.choices
                origins.user_keys |= loaded.choices.keys()
                for key, value in leaves(loaded.content, prefix):
                    (origins.required if value == "???" else origins.user_keys).add(key)
        for text in overrides:
            key = text.partition("=")[0].lstrip("+~")
            if key in origins.choices and key in schema.TOP_LEVEL and key not in self._user_configs.plain_keys:
                continue  # it chooses from the group, and does not set the key
            origins.user_keys |= dict(leaves({key: self._parser.parse_override(text).value()})).keys()
            origins.places.pop(key, None)
        return origins

    def sweep(self, words: list[str], multirun: bool) -> list[HydraJob]:
        """Every trial, checked. With a sweeper plugin, which chooses its trials as it goes, only the first."""
        self.overrides = overrides = self.parse(words)
        self.hydra_config = self.compose(list(map(grammar.first_of, overrides)), RunMode.MULTIRUN).hydra
        hydra = resolve.to_plain(self.hydra_config)
        sections = {key: value for key, value in hydra.items() if isinstance(value, dict)}
        sweeper, launcher = sections.get("sweeper", {}), sections.get("launcher", {})
        self.has_sweeper = "BasicSweeper" not in sweeper.get("_target_", "BasicSweeper")
        self.has_launcher = "BasicLauncher" not in launcher.get("_target_", "BasicLauncher")
        params = {}
        with self._explaining_errors(), interpolation.omegaconf_limits():
            multirun = multirun or self.has_sweeper or self.hydra_config.mode == RunMode.MULTIRUN
            if sweeper.get("params"):
                params = dict(self.hydra_config.sweeper.params)
        if params:
            overrides = self.parse([f"{key}={value}" for key, value in params.items()] + words)
        multirun = multirun or bool(params) or any(map(grammar.sweeper_param, words))
        overrides = list({override.get_key_element(): override for override in overrides}.values())
        self.fixed_keys = {o.get_key_element() for o in overrides if not o.is_sweep_override()}
        swept = [o.get_key_element() for o in overrides if o.is_sweep_override()]
        if swept and not multirun:
            raise ConfigError(f"{swept[0]} has several values. Add -m to run a sweep.")
        if self.has_sweeper:
            return self._jobs([list(map(grammar.first_of, overrides))], multirun)
        return self._jobs(grammar.grid(overrides), multirun)

    def _jobs(self, combinations: list[list[str]], multirun: bool) -> list[HydraJob]:
        # Composing takes a tenth of a second, so it is done once for all trials that differ only in plain values.
        plain = {text: self._plain_value(text) for text in {text for texts in combinations for text in texts}}
        composed: dict[tuple[str, ...], tuple[dict[str, Any], Origins]] = {}
        jobs = []
        for number, texts in enumerate(combinations):
            if (rest := tuple(text for text in texts if plain[text] is None)) in composed:
                content, origins = composed[rest]
                content = content | dict(filter(None, map(plain.get, texts)))
            else:
                content, origins, interpolates = self._compose_job(texts, number, multirun)
                if not interpolates:
                    composed[rest] = content, origins
            jobs.append(
                HydraJob(schema.to_trial(content, origins, self.command), grammar.varied(texts, self.fixed_keys))
            )
            key = schema.OPTIMIZED_METRIC
            self.optimized_metrics = parse_key(key, content[key], schema.TOP_LEVEL)
        return jobs

    def _compose_job(self, texts: list[str], number: int, multirun: bool) -> tuple[dict[str, Any], Origins, bool]:
        """The resolved config, its origins, and whether it had interpolations."""
        config = self.compose(texts)
        origins, raw = self.origins(config, texts), resolve.unresolved_job(config)
        unused_keys.check_keys(raw, origins, self.command)
        self.user_keys |= origins.user_keys
        self.reads_hydra |= "${hydra" in str(raw)
        interpolates = bool(_VARYING.search(f"{raw} {resolve.to_plain(config.hydra.job)['env_set']}"))
        has_plugin = self.has_sweeper or self.has_launcher
        if interpolates or has_plugin:
            resolve.begin_job(config, number, multirun, self.resolver_cache)
        content = resolve.resolved_job(config, origins, self.resolver_cache)
        if has_plugin:
            resolve.resolved_hydra(config)  # a check: the plugin will resolve this part without our limits
        if not self.has_launcher:  # a launcher sets each job's variables itself
            environment = interpolation.resolve(config.hydra.job, ["env_set"], origins.places)["env_set"]
            if number and environment != self.environment:
                raise ConfigError("hydra.job.env_set must be the same for all trials, which start from one process.")
            self.environment = environment
        return content, origins, interpolates

    def _plain_value(self, text: str) -> tuple[str, Any] | None:
        key = text.partition("=")[0]
        if key not in schema.TOP_LEVEL or key in list(self.hydra_config.runtime.choices):
            return None
        with self._explaining_errors():
            value = self._parser.parse_override(text).value()
        return None if "${" in str(value) else (key, value)

    @contextlib.contextmanager
    def _explaining_errors(self, overrides: list[str] | None = None) -> Iterator[None]:
        """Hydra meets a bad config with errors of many types, from KeyError to AssertionError."""
        try:
            yield
        except TrainperfError:
            raise
        except RecursionError:
            raise ConfigError(TOO_MANY_CONFIGS) from None
        except Exception as error:
            raise ConfigError(self._explain(error, overrides or [])) from None

    def _explain(self, error: Exception, overrides: list[str]) -> str:
        if type(error) is KeyError:
            return f"The config needs {error}, which is not set. Is it a variable of hydra.job.env_copy?"
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            return self._explain_missing(error.missing_cfg_file)
        message = " ".join(str(error).split("Config search path")[0].split())
        match = re.search(r"Could not override '([^']+)'\. To append", message)
        if not match or match[1].startswith("hydra"):
            cause = " ".join(str(error.__cause__ or "").split())
            return f"{message} {cause}".strip()[:500] or f"Hydra cannot compose this config: {type(error).__name__}."
        key = match[1]
        if key.startswith(("recipe.args.", "recipe.trainer.")):
            return f"{key} is a new key, so it needs a plus sign: +{key}=..."
        groups = [text for text in overrides if self.hydra.options(text.partition("=")[0].lstrip("+"), [])]
        return unused_keys.unknown_key_message(key, resolve.unresolved_job(self.compose(groups)))

    def _explain_missing(self, path: str) -> str:
        group, _, name = path.rpartition("/")
        options = self.hydra.config_loader.get_group_options(group)
        message = f"There is no config {path}."
        if group and options:
            message = f"{group}={name} is not valid: use one of {', '.join(options)}."
        place = self._user_configs.place_of(name)
        return (f"{place}: {message}" if place else message) + did_you_mean(name, options)
