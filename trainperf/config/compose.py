"""Compose configs with Hydra: its groups, override grammar and sweeps, and the user's own files."""

import contextlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainperf._utils.values import parse_key
from trainperf._utils.yaml_file import leaves
from trainperf.config import overrides as grammar
from trainperf.config import resolving, schema, unused
from trainperf.config.hydra_internals import HydraApp, expand_sweep
from trainperf.config.resolving import Origins
from trainperf.config.users_configs import OUR_FOLDER, UsersConfigs, UsersFolder
from trainperf.errors import ConfigError, TrainperfError, did_you_mean
from trainperf.records import nodes
from trainperf.records.trial import Options, Trial, labels
from trainperf.records.trial import overrides as as_overrides
from trainperf.settings import DEFAULTS
from trainperf.tracking.secrets import hide


@dataclass
class Point:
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
        # Settings start as None, so that a composed config shows which of them an override, a file or a preset gave.
        keys = dict.fromkeys((*DEFAULTS, schema.OPTIMIZED)) | vars(Options()) | {"recipe": schema.COMMON}
        ConfigStore.instance().store("trainperf_keys", keys)
        self._users = UsersFolder.current = UsersConfigs.find(config_dir, config_name, config_path)
        Plugins.instance().register(UsersFolder)
        sources = [f"{UsersFolder.scheme()}://{folder.resolve()}" for folder in self._users.folders]
        self.hydra = HydraApp(self._users.name, OUR_FOLDER, sources)
        self._parser = OverridesParser.create(self.hydra.config_loader)
        self.resolver_cache: dict[str, Any] = defaultdict(dict)
        # What `sweep` finds out.
        self.overrides: list[Override] = []
        self.head = DictConfig({})  # the first trial's config, for its `hydra` part
        self.fixed: set[str] = set()  # the keys of the overrides that have one value
        self.named: set[str] = set()  # the keys in the user's files and overrides, even those set to null
        self.environment: dict[str, str] = {}
        self.optimized: list[str] | None = None
        self.has_sweeper = self.has_launcher = self.reads_hydra = False

    def parse(self, arguments: list[str]) -> list[Override]:
        """Checked, and spelled as Hydra needs them."""
        parsed = [grammar.parse(self._parser, grammar.sweeper_param(word) or word) for word in arguments]
        paths = [o.input_line or "" for o in parsed if o.key_or_group == "hydra.searchpath"]
        with self._explaining([]):
            options = {o.key_or_group: self.hydra.options(o.key_or_group, paths) for o in parsed}
            parsed = [self._checked(o, options[o.key_or_group], parsed) for o in parsed]
            chosen = [o for o in parsed if options[o.key_or_group] and o.key_or_group not in self._users.plain_keys]
            earlier = paths + [grammar.first_of(o) for o in chosen if o.is_add()]
            for override in (o for o in chosen if not o.is_add() and not o.is_delete()):
                added = self._added_unless_listed(override, earlier)
                parsed[parsed.index(override)] = added
                earlier.append(grammar.first_of(added))
        return parsed

    def _checked(self, override: Override, options: list[str], others: list[Override]) -> Override:
        key = override.key_or_group
        if self.command:
            unused.refuse_with_command(key)
        grammar.check_sweep(override)
        if options and key in schema.TOP_LEVEL and self._is_plain_value(override, options):
            if sum(other.key_or_group == key for other in others) > 1:
                raise ConfigError(f"{key} is both a key and a group. Give one of the two in a config file.")
            self._users.plain_keys.add(key)
        elif options:
            clash = f" A folder makes {key} a group. For the key, write ++{key}=..." if key in schema.TOP_LEVEL else ""
            grammar.check_options(override, options, clash)
            return override
        grammar.check_values(override)
        return override

    def _is_plain_value(self, override: Override, options: list[str]) -> bool:
        """For a key that shares its name with a folder of the user's, as `experiment` often does."""
        key = override.key_or_group
        if override.is_force_add():
            return True
        if self._has_config_dir or override.is_add() or any(str(v) in options for v in grammar.values_of(override)):
            return False
        warnings.warn(f"The folder {key} has no such config, so {key}= sets the key of that name.", stacklevel=2)
        return True

    def _added_unless_listed(self, override: Override, earlier: list[str]) -> Override:
        """`experiment=big` means `+experiment=big` where no defaults list has that group."""
        if override.key_or_group in schema.GROUPS or override.is_hydra_override():
            return override
        if override.get_key_element() in self.hydra.defaults_list(earlier).overrides.known_choices:
            return override
        return grammar.parse(self._parser, f"+{override.input_line}")

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self._explaining(overrides):
            return self.hydra.compose(overrides, mode)

    def origins(self, config: DictConfig, overrides: list[str]) -> Origins:
        origins = Origins(set(), {}, dict(config.hydra.runtime.choices))
        sources = config.hydra.runtime.config_sources
        more = [Path(s.path) for s in sources if s.provider.startswith("hydra.searchpath") and s.schema == "file"]
        for default in self.hydra.defaults_list(overrides).defaults if self._users.folders or more else ():
            if users := self._users.load(default.config_path or "", more):
                prefix = f"{default.package}." if default.package else ""
                origins.places |= {prefix + key: users.file.place(key) for key in users.file.lines}
                origins.places |= {group: users.file.place(key) for group, key in users.choices.items()}
                for key, value in leaves(users.content, prefix):
                    (origins.required if value == "???" else origins.named).add(key)
                origins.named |= users.choices.keys()
        for text in overrides:
            key = text.partition("=")[0].lstrip("+~")
            if key in origins.choices and key in schema.TOP_LEVEL and key not in self._users.plain_keys:
                continue  # the group, and not the key
            override = self._parser.parse_override(text)
            origins.named |= dict(leaves({key: override.value()})).keys()
            origins.places.pop(key, None)
        return origins

    def sweep(self, arguments: list[str], multirun: bool) -> list[Point]:
        """Every trial, checked. A sweeper plugin chooses its trials as it goes, so this then gives only one."""
        self.overrides = overrides = self.parse(arguments)
        first = [grammar.first_of(override) for override in overrides]
        self.head = self.compose(first, RunMode.MULTIRUN)
        sweeper, launcher = self._plugin("sweeper"), self._plugin("launcher")
        self.has_sweeper = "BasicSweeper" not in sweeper.get("_target_", "BasicSweeper")
        self.has_launcher = "BasicLauncher" not in launcher.get("_target_", "BasicLauncher")
        if sweeper.get("params"):
            with self._explaining([]):
                params = [f"{key}={value}" for key, value in self.head.hydra.sweeper.params.items()]
            overrides = self.parse(params + arguments)
        overrides = list({override.get_key_element(): override for override in overrides}.values())
        self.fixed = {o.get_key_element() for o in overrides if not o.is_sweep_override()}
        swept = [o.get_key_element() for o in overrides if o.is_sweep_override()]
        multirun = (
            multirun or self.has_sweeper or bool(sweeper.get("params")) or self.head.hydra.mode == RunMode.MULTIRUN
        )
        multirun = multirun or any(map(grammar.sweeper_param, arguments))
        if swept and not multirun:
            raise ConfigError(f"{swept[0]} has several values. Add -m to run a sweep.")
        if self.has_sweeper:
            return self._points([[grammar.first_of(override) for override in overrides]], multirun)
        grammar.check_grid(overrides)
        return self._points(expand_sweep(overrides), multirun)

    def _plugin(self, kind: str) -> dict[str, Any]:
        hydra: Any = OmegaConf.to_container(self.head.hydra)
        return hydra[kind] if isinstance(hydra.get(kind), dict) else {}

    def _points(self, combinations: list[list[str]], multirun: bool) -> list[Point]:
        # Composing takes a tenth of a second, so it is done once for all trials that differ only in plain values.
        plain = {text: self._plain_value(text) for text in {text for texts in combinations for text in texts}}
        composed: dict[tuple[str, ...], tuple[dict[str, Any], Origins]] = {}
        points = []
        for number, texts in enumerate(combinations):
            if (rest := tuple(text for text in texts if plain[text] is None)) in composed:
                content, origins = composed[rest]
                content = content | dict(filter(None, map(plain.get, texts)))
            else:
                content, origins, is_reusable = self._job(texts, number, multirun)
                if is_reusable:
                    composed[rest] = content, origins
            points.append(Point(resolving.trial_of(content, origins, self.command), varied(texts, self.fixed)))
            self.optimized = parse_key(schema.OPTIMIZED, content[schema.OPTIMIZED], schema.TOP_LEVEL)
        return points

    def _job(self, texts: list[str], number: int, multirun: bool) -> tuple[dict[str, Any], Origins, bool]:
        """A resolved config, its origins, and whether it is free of interpolations."""
        config = self.compose(texts)
        origins, raw = self.origins(config, texts), resolving.unresolved(config)
        resolving.check_keys(raw, origins, self.command)
        self.named |= origins.named
        self.reads_hydra |= "${hydra" in str(raw)
        interpolates = "${" in f"{raw} {OmegaConf.to_container(config.hydra.job.env_set)}"
        if interpolates:
            resolving.begin_job(config, number, multirun, self.resolver_cache)
        content = resolving.resolved(config, origins, self.resolver_cache)
        if not self.has_launcher:  # which sets each job's variables itself
            with self._explaining([]):
                environment = dict(config.hydra.job.env_set)
            if number and environment != self.environment:
                raise ConfigError("hydra.job.env_set must be the same for all trials, which start from one process.")
            self.environment = environment
        return content, origins, not interpolates

    def _plain_value(self, text: str) -> tuple[str, Any] | None:
        key = text.partition("=")[0]
        is_plain = key in schema.TOP_LEVEL and "${" not in text and key not in self.head.hydra.runtime.choices
        return (key, self._parser.parse_override(text).value()) if is_plain else None

    @contextlib.contextmanager
    def _explaining(self, overrides: list[str]) -> Iterator[None]:
        """Hydra meets a bad config with errors of many types, from KeyError to AssertionError."""
        try:
            yield
        except TrainperfError:
            raise
        except RecursionError:
            raise ConfigError("The defaults lists include each other without end.") from None
        except Exception as error:
            raise ConfigError(self._explain(error, overrides)) from None

    def _explain(self, error: Exception, overrides: list[str]) -> str:
        if type(error) is KeyError:
            return f"The config needs {error}, which is not set. Is it a variable of hydra.job.env_copy?"
        message = " ".join(str(error).split("Config search path")[0].split())
        match = re.search(r"Could not override '([^']+)'\. To append", message)
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            return self._explain_missing(error.missing_cfg_file)
        if not match or match[1].startswith("hydra"):
            cause = " ".join(str(error.__cause__ or "").split())
            return f"{message} {cause}".strip()[:500] or f"Hydra cannot compose this config: {type(error).__name__}."
        key = match[1]
        if key.startswith(("recipe.args.", "recipe.trainer.")):
            return f"{key} is a new key, so it needs a plus sign: +{key}=..."
        groups = [text for text in overrides if self.hydra.options(text.partition("=")[0].lstrip("+"), [])]
        return unused.unknown_key(key, resolving.unresolved(self.compose(groups)))

    def _explain_missing(self, path: str) -> str:
        group, _, name = path.rpartition("/")
        options = self.hydra.config_loader.get_group_options(group)
        message = f"There is no config {path}."
        if group and options:
            message = f"{group}={name} is not valid: use one of {', '.join(options)}."
        place = self._users.place_of(name)
        return (f"{place}: {message}" if place else message) + did_you_mean(name, options)


def varied(overrides: list[str], fixed: set[str]) -> dict[str, str]:
    """The overrides of one trial that tell it from the others, as they are typed."""
    pairs = [text.partition("=")[::2] for text in overrides]
    return {key.lstrip("+"): _as_typed(value) for key, value in pairs if key not in fixed}


def _as_typed(value: str) -> str:
    return value.lower() if value in ("True", "False") else value.strip("'\"")
