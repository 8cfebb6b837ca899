"""Compose configs with Hydra: its groups, override grammar and sweeps, and the user's own files."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainperf import conf
from trainperf.cli import schema
from trainperf.cli.hydra_internals import HydraApp, expand_sweep
from trainperf.errors import ConfigError, did_you_mean
from trainperf.settings import DEFAULTS, without_header
from trainperf.tracking.secrets import hide
from trainperf.trial import Options, Trial
from trainperf.values import parse_key
from trainperf.yamlfile import read_yaml

MAX_TRIALS = 10_000
_GROUPS = ("recipe", "data", "preset")
_TEXT_KEYS = ("experiment", "tracking_uri", "checkpoint", "data.root", "recipe.target", "recipe.metric")
_BASE, _USERS = "config", "trainperf_user_config"


@dataclass
class Point:
    """One trial of a sweep, with the overrides that tell it from the others."""

    trial: Trial
    varied: dict[str, str]


class Composer:
    def __init__(self, config_dir: str | None, config_name: str | None, command: list[str] | None = None) -> None:
        self.command = command
        # Settings start as None, so that a composed config shows which of them an override, a file or a preset gave.
        keys = dict.fromkeys(DEFAULTS) | vars(Options()) | {"recipe": schema.COMMON}
        ConfigStore.instance().store("keys", keys)
        folder = Path(config_dir).expanduser().resolve() if config_dir else None
        if folder:
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {config_dir} is not a folder.")
            for group in _GROUPS:
                for file in folder.glob(f"{group}/*.yaml"):
                    read_yaml(file)  # for its limits and its error messages
        self.hydra = HydraApp(Path(conf.__file__).parent, folder)
        self.parser = OverridesParser.create(self.hydra.config_loader)
        self.name, self.has_users_groups = _BASE, bool(config_dir)
        self.named: set[str] = set()  # the keys in the user's file and overrides, even those set to null
        if config_name and (users_file := _find_file(config_dir, config_name)):
            self._layer(users_file)

    def _layer(self, file: Path) -> None:
        """Put the user's file over the defaults, whether or not it lists them itself."""
        content, lines = read_yaml(file)
        content = without_header(content, file)
        self.named |= content.keys()
        listed = content.pop("defaults", None) or []
        listed += [{group: content.pop(group)} for group in _GROUPS if isinstance(content.get(group), str)]
        for group in schema.GROUP_KEYS:
            for key in content.get(group) or ():
                self._refuse_with_command(f"{group}.{key}")
        for key, value in content.items():
            if key not in ("recipe", "data", "hydra") and "${" not in str(value):
                try:
                    parse_key(key, value, schema.TOP_LEVEL)
                except ConfigError as error:
                    raise ConfigError(f"{file}, line {lines.get(key, 1)}: {error}") from None
        files = [entry for entry in listed if isinstance(entry, str) and entry.lstrip("/") not in (_BASE, "_self_")]
        choices = [item for entry in listed if isinstance(entry, dict) for item in entry.items()]
        for group, _ in choices:
            self._refuse_with_command(group.removeprefix("override ").lstrip("/"))
        overrides = [{f"override {group.removeprefix('override ')}": choice} for group, choice in choices]
        ConfigStore.instance().store(_USERS, {"defaults": [_BASE, *files, "_self_", *overrides], **content})
        self.name = _USERS

    def _refuse_with_command(self, key: str) -> None:
        group, _, inner = key.partition(".")
        if self.command and group in schema.GROUP_KEYS and not (group == "recipe" and inner in schema.FOR_COMMANDS):
            raise ConfigError(
                f"{key} cannot go with a command, which brings its own model and data. "
                "Put the command's own arguments after the --."
            )

    def parse(self, arguments: list[str]) -> list[Override]:
        return [self._parse(argument) for argument in arguments]

    def _parse(self, argument: str) -> Override:
        key, equals, value = argument.partition("=")
        if not equals and not key.startswith("~"):
            raise ConfigError(f"{argument} is not an override: write KEY=VALUE.{did_you_mean(key, schema.TOP_LEVEL)}")
        quoted = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
        # Hydra's grammar would turn 007 into 7, and refuses ~, brackets and other scripts in a bare path.
        is_text = key in _TEXT_KEYS and value != "null" and not re.search(r"""^['"]|,|\$\{""", value)
        if is_text:
            attempts = [quoted]
        elif re.search(r"""[,(\[{'"]""", value):  # a sweep, a list or quotes: a mistake in it is not plain text
            attempts = [argument]
        else:
            attempts = [argument, quoted]
        for attempt in attempts:
            try:
                return self.parser.parse_override(attempt)
            except HydraException as error:
                problem = str(error).splitlines()[0]
        raise ConfigError(f"Cannot read the override for {key}: {problem}. Put odd values in quotes: \"{key}='...'\".")

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        try:
            return self.hydra.compose(self.name, overrides, mode)
        except (HydraException, OmegaConfBaseException) as error:
            raise self._explain(error, overrides) from None

    def as_yaml(self, arguments: list[str], part: str, package: str | None, resolve: bool) -> str:
        """What Hydra's `--cfg` shows, less credentials."""
        overrides = self.parse(arguments)
        self._check(overrides)
        config = self.compose([o.input_line or "" for o in overrides if not o.is_sweep_override()])
        config.update({key: DEFAULTS[key] for key in _absent(OmegaConf.to_container(config))})
        if self.command:
            with open_dict(config):
                del config["data"]
                config.recipe = {key: config.recipe.get(key) for key in schema.FOR_COMMANDS}
        HydraConfig.instance().set_config(config)
        shown = {"job": task_config(config), "hydra": OmegaConf.masked_copy(config, ["hydra"]), "all": config}[part]
        try:
            content = OmegaConf.to_container(shown, resolve=resolve, enum_to_str=True)
            for key in package.split(".") if package else ():
                content = content[key]  # type: ignore[index,call-overload]
        except (KeyError, TypeError, OmegaConfBaseException) as error:
            raise ConfigError(f"Cannot show {package or 'the config'}: {str(error).splitlines()[0]}") from None
        return yaml.safe_dump(hide(content), sort_keys=False, allow_unicode=True)

    def sweep(self, arguments: list[str], multirun: bool) -> list[Point]:
        """Every trial, checked. Whatever can be refused without composing is refused first, which is quick."""
        overrides = self.parse(arguments)
        self._check(overrides)
        first = expand_sweep(overrides)[0]
        head = self.compose(first, RunMode.MULTIRUN)
        if "BasicSweeper" not in head.hydra.sweeper._target_:
            raise ConfigError("Only Hydra's basic sweeper is supported: every trial is checked before the first runs.")
        if head.hydra.sweeper.params:
            overrides = self.parse([f"{k}={v}" for k, v in head.hydra.sweeper.params.items()]) + overrides
            self._check(overrides)
        swept = [o.get_key_element() for o in overrides if o.is_sweep_override()]
        if swept and not multirun and not head.hydra.sweeper.params:
            raise ConfigError(f"{swept[0]} has several values. Add -m to run a sweep.")
        self.named |= {override.key_or_group for override in overrides}
        self.launcher = head.hydra.launcher._target_
        self.arguments = [o.input_line or "" for o in overrides]
        combinations = expand_sweep(overrides)
        # Composing takes a tenth of a second, so it is done once for all trials that differ only in plain values.
        plain = {text: self._plain_value(text) for text in {text for texts in combinations for text in texts}}
        composed = {}
        for texts in combinations:
            if (rest := tuple(text for text in texts if plain[text] is None)) not in composed:
                composed[rest] = task_config(self.compose(list(rest)))
                schema.to_trial(resolved(composed[rest], {}), self.command)
        points = []
        for texts in combinations:
            rest = tuple(text for text in texts if plain[text] is None)
            pairs = [text.partition("=")[::2] for text in texts]
            trial = schema.to_trial(resolved(composed[rest], dict(filter(None, map(plain.get, texts)))), self.command)
            varied = {key.lstrip("+"): _as_typed(value) for key, value in pairs if key in swept}
            points.append(Point(trial, varied))
        return points

    def _plain_value(self, text: str) -> tuple[str, Any] | None:
        key = text.partition("=")[0]
        return (key, self.parser.parse_override(text).value()) if key in schema.TOP_LEVEL and "${" not in text else None

    def _check(self, overrides: list[Override]) -> None:
        trials = 1
        for override in overrides:
            key = override.key_or_group
            self._refuse_with_command(key)
            if override.is_sweep_override() and not override.is_discrete_sweep():
                raise ConfigError(f"{key} must sweep over a list or a range of values.")
            choices = list(itertools.islice(_values(override), MAX_TRIALS + 1))
            trials *= len(choices)
            if trials > MAX_TRIALS:
                raise ConfigError(f"The sweep has more than {MAX_TRIALS:,} trials, which is the limit. Split it.")
            for value in [] if override.is_delete() else choices:
                self._check_value(key, getattr(value, "text", value))

    def _check_value(self, key: str, value: Any) -> None:
        group, _, inner = key.partition(".")
        is_group = key in _GROUPS or (self.has_users_groups and key not in schema.TOP_LEVEL and "." not in key)
        if is_group and (options := self.hydra.config_loader.get_group_options(key)):
            if value not in options:
                raise ConfigError(
                    f"{key}={value} is not valid: use one of {', '.join(options)}.{did_you_mean(value, options)}"
                )
        elif group.startswith("hydra") or "${" in str(value):
            return
        elif group not in schema.GROUP_KEYS:
            dotted = {f"{name}.{inner_key}": str for name, keys in schema.GROUP_KEYS.items() for inner_key in keys}
            if nested := [name for name in dotted if name.endswith(f".{key}")]:
                raise ConfigError(f"Unknown key {key}. Did you mean {' or '.join(nested)}?")
            parse_key(key, value, schema.TOP_LEVEL | dotted | dict.fromkeys(_GROUPS, str))
        elif inner in schema.GROUP_KEYS[group] and not self.has_users_groups:
            parse_key(inner, value, schema.GROUP_KEYS[group], f"{group}.")

    def _explain(self, error: Exception, overrides: list[str]) -> ConfigError:
        message = " ".join(str(error).split("Config search path")[0].split())
        match = re.search(r"Could not override '([^']+)'", message)
        if not match or not any(text.startswith(f"{match[1]}=") for text in overrides) or match[1] in _GROUPS:
            cause = " ".join(str(error.__cause__ or "").split())
            return ConfigError(f"{message} {cause}".strip()[:500])
        key = match[1]
        if key.startswith(("recipe.args.", "recipe.trainer.")):
            return ConfigError(f"{key} is a new key, so it needs a plus sign: +{key}=...")
        config = self.compose([text for text in overrides if text.partition("=")[0] in _GROUPS])
        known = [f"{group}.{inner_key}" for group in schema.GROUP_KEYS for inner_key in config[group]]
        group = key.partition(".")[0]
        where = f" for {group}={config[group].get('name')}" if group in schema.GROUP_KEYS else ""
        return ConfigError(f"Unknown key {key}{where}.{did_you_mean(key, known)}")


def _as_typed(value: str) -> str:
    return value.lower() if value in ("True", "False") else value.strip("'\"")


def _values(override: Override) -> Iterator[Any]:
    return override.sweep_iterator() if override.is_sweep_override() else iter([override.value()])


def _find_file(config_dir: str | None, name: str) -> Path | None:
    folder = Path(config_dir or ".").expanduser()
    for path in (folder / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml")):
        if path.is_file() and (config_dir or name != _BASE):
            return path
    if name == _BASE:
        return None
    known = [path.stem for path in folder.glob("*.y*ml")]
    raise ConfigError(f"--config-name {name}: there is no such file in {folder}.{did_you_mean(name, known)}")


def task_config(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def _absent(content: Any) -> list[str]:
    return [key for key in DEFAULTS if key in content and content[key] is None]


def resolved(config: DictConfig, changes: dict[str, Any]) -> dict[str, Any]:
    try:
        content: Any = OmegaConf.to_container(config, throw_on_missing=True)
        if "${" not in str(content):
            return content | changes
        # `${precision}` reads the default of a setting that was not given.
        absent = _absent(content | changes)
        filled = OmegaConf.create(content | changes | {key: DEFAULTS[key] for key in absent})
        content = OmegaConf.to_container(filled, resolve=True)
        return content | dict.fromkeys(absent)
    except OmegaConfBaseException as error:
        raise ConfigError(" ".join(str(error).split())[:300]) from None
