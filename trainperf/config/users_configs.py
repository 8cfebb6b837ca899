"""The user's folders of configs, as a source for Hydra.

Hydra's own source reads only UTF-8, takes any folder for a group, and knows nothing of our defaults. This one reads
through `read_yaml`, and rewrites each file's `defaults` list so that the file lies over those defaults.
"""

import functools
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainperf import conf
from trainperf._utils.files import expanded
from trainperf._utils.yaml_file import YamlFile, read_yaml
from trainperf.config import schema
from trainperf.errors import ConfigError, did_you_mean
from trainperf.settings import without_header

BASE, OUR_FOLDER = "config", Path(conf.__file__).parent
_SUFFIXES = (".yaml", ".yml")
# Hydra would overlook this line below another comment, and would refuse a comment such as `# @author A B`.
_PACKAGE = re.compile(r"(?:[ \t]*(?:#.*|---)?\r?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")
_SELF, _GLOBAL = "_self_", "_global_"


@dataclass
class UsersConfig:
    """One file, as Hydra gets it."""

    file: YamlFile
    package: str | None
    content: dict[str, Any]
    defaults: list[Any] = field(default_factory=list)
    # The groups that it chooses an option of, each with the key on whose line it does so.
    choices: dict[str, str] = field(default_factory=dict)


@dataclass
class UsersConfigs:
    """What one command line adds to our configs."""

    folders: list[Path]
    primary: Path | None
    name: str = BASE  # of the primary config, for Hydra
    # Keys that are given a plain value, though a folder has their name.
    plain_keys: set[str] = field(default_factory=set)
    # Configs that are no files, each with the one override that it holds.
    choosers: dict[str, dict[str, Any]] = field(default_factory=dict)
    _loaded: dict[Path, UsersConfig] = field(default_factory=dict)

    def __deepcopy__(self, _: Any) -> "UsersConfigs":
        return self  # Hydra copies its sources for each composition

    @classmethod
    def find(cls, config_dir: str | None, config_name: str | None, config_path: str | None) -> "UsersConfigs":
        """The folder of the primary config is searched first, as in any Hydra program."""
        given = {"--config-path": config_path, "--config-dir": config_dir}
        for flag, folder in given.items():
            if folder and not expanded(folder).is_dir():
                raise ConfigError(f"{flag} {folder} is not a folder.")
        folders = [expanded(folder) for folder in given.values() if folder]
        if config_name:
            primary = _find_primary(config_name, [*folders, Path()])
        else:
            primary = _file_in(folders[0], BASE) if folders else None
            if primary and not config_path:
                warnings.warn(f"{primary} is not read. To use it, add --config-name {BASE}.", stacklevel=2)
                primary = None
        if not primary:
            return cls(folders, None)
        name = primary.stem if _file_in(primary.parent, primary.stem) == primary else primary.name
        return cls(list(dict.fromkeys([primary.parent, *folders])), primary, name)

    def file(self, folder: Path, name: str) -> Path | None:
        if self.primary and name == self.name:
            return self.primary
        return _file_in(folder, name) if self.primary or name != BASE else None

    def load(self, name: str, more_folders: list[Path] | None = None) -> UsersConfig | None:
        """None for a config that is not the user's."""
        files = (self.file(folder, name) for folder in self.folders + (more_folders or []))
        if (path := next(filter(None, files), None)) and path not in self._loaded:
            self._loaded[path] = self._adapted(read_yaml(path), name.rpartition("/")[0])
        return self._loaded[path] if path else None

    def place_of(self, option: str) -> str | None:
        """The file and line where a config is asked for by this name."""
        mention = re.compile(rf"^[^#\n]*(?<![\w.-]){re.escape(option)}(?![\w.-])", re.MULTILINE)
        for file in (config.file for config in self._loaded.values()):
            if match := mention.search(file.text):
                return f"{file.path}, line {len(file.text[: match.end()].splitlines())}"
        return None

    def _adapted(self, file: YamlFile, group: str) -> UsersConfig:
        try:
            content: Any = OmegaConf.to_container(OmegaConf.create(file.text if file.content else ""))
        except OmegaConfBaseException as error:
            raise ConfigError(f"{file.place(str(error.full_key))}: {str(error).splitlines()[0]}") from None
        header = _PACKAGE.match(file.text) if file.path != self.primary else None
        package = header[1] if header else None
        # Under the name of one of these groups, the file's keys could only be refused.
        if package is None and (group == "preset" or group in schema.TOP_LEVEL):
            package = _GLOBAL
        listed = content.pop("defaults", None) or []
        if not isinstance(listed, list):
            raise ConfigError(f"{file.place('defaults')}: defaults is a list, with lines such as `- recipe: vit`.")
        if listed and _SELF not in listed:
            listed.append(_SELF)
        if file.path != self.primary and package != _GLOBAL and (package or group):
            return UsersConfig(file, package, content, listed)
        if isinstance(content.get("experiment"), int | float):  # a name such as 007 or 1.10, as on the command line
            content["experiment"] = yaml.load(file.text, yaml.BaseLoader).get("experiment", content["experiment"])
        config = UsersConfig(file, package, without_header(content, file.path))
        self._rewrite_defaults(config, listed or [_SELF], is_in_group=bool(group))
        return config

    def _rewrite_defaults(self, config: UsersConfig, listed: list[Any], is_in_group: bool) -> None:
        """Our defaults already choose an option of each of our groups, so a second choice must be an override."""
        is_primary = config.file.path == self.primary
        ours = [e for e in read_yaml(OUR_FOLDER / f"{BASE}.yaml").content["defaults"] if e != _SELF and is_primary]
        entries: list[Any] = []
        overrides = []
        for entry in listed:
            if entry == _SELF:
                entries += [*(self._choosing(*choice) for choice in _choices_in_content(config)), _SELF]
            elif isinstance(entry, dict) and len(entry) == 1:
                ((key, option),) = entry.items()
                *keywords, path = str(key).split(" ")
                group = path.lstrip("/") if path.startswith("/") or not is_in_group else ""
                is_chosen = group in schema.GROUPS or group.startswith("hydra/")
                if is_chosen:
                    config.choices[group] = "defaults"
                if "override" in keywords:
                    overrides.append(entry)
                elif is_primary and group == "preset":  # its place in the list says which keys it beats
                    ours = [default for default in ours if "preset" not in default]
                    entries.append(entry)
                else:
                    entries.append(self._choosing(group, option) if is_chosen else entry)
            elif not self._means_our_defaults(entry, config.file.path, is_in_group):
                entries.append(entry)
        config.defaults = [*ours, *entries, *overrides]

    def _choosing(self, group: str, option: Any) -> str:
        """An entry that overrides a group. Unlike `override` it may stand anywhere, and later entries beat it."""
        name = f"choice-{len(self.choosers) + 1}-of-{group.replace('/', '-')}"
        self.choosers[name] = {f"override /{group}": option}
        return f"/{name}"

    def _means_our_defaults(self, entry: Any, listed_in: Path, is_in_group: bool) -> bool:
        if entry != f"/{BASE}" and (entry != BASE or is_in_group):
            return False
        return all(self.file(folder, BASE) in (None, listed_in, self.primary) for folder in self.folders)


def _choices_in_content(config: UsersConfig) -> list[tuple[str, str]]:
    """Take out `recipe: vit` and `recipe: {name: vit}`, and return each group with its option."""
    chosen = []
    for group in (*schema.GROUPS, "hydra"):  # an empty one would wipe out the defaults
        value, option = config.content.get(group), None
        if value in (None, {}) or (isinstance(value, str) and group != "hydra" and "${" not in value):
            option = config.content.pop(group, None)
        elif not isinstance(value, dict):
            raise ConfigError(f"{config.file.place(group)}: {group} takes the name of an option, or keys below it.")
        elif (
            group in schema.GROUP_KEYS and isinstance(value, dict) and str(value.get("name")) in schema.built_in(group)
        ):
            is_another_function = value.get("target") and not schema.is_built_in(value) and value["name"] != "custom"
            option = None if is_another_function else value.pop("name")
        if option:
            config.choices[group] = group
            chosen.append((group, option))
    return chosen


def _file_in(folder: Path, name: str) -> Path | None:
    names = [name] if name.endswith(_SUFFIXES) else [name + suffix for suffix in _SUFFIXES]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _find_primary(name: str, folders: list[Path]) -> Path | None:
    wanted = expanded(name)
    for folder in folders:
        if file := _file_in(folder, str(wanted)) or (folder / wanted if (folder / wanted).is_file() else None):
            return file
    if name == BASE:
        return None
    known = [path.stem for path in (folders[0] / wanted).parent.glob("*.y*ml")]
    raise ConfigError(
        f"--config-name {name}: there is no such file in {folders[0].absolute()}.{did_you_mean(wanted.name, known)}"
    )


@functools.cache
def _holds_configs(folder: Path, _changed: int) -> bool:
    """Cached, since `data` beside a settings file may hold a million images."""
    return any(path.suffix in _SUFFIXES for path in folder.glob("*.y*ml"))


class UsersFolder(ConfigSource):
    # Hydra makes its sources itself, from a path alone.
    current: ClassVar[UsersConfigs]

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._configs = self.current

    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        folder = Path(self.path, config_path)
        if config_path in self._configs.plain_keys or not folder.is_dir():
            return False
        return not config_path or _holds_configs(folder, folder.stat().st_mtime_ns)

    def is_config(self, config_path: str) -> bool:
        return config_path in self._configs.choosers or bool(self._configs.file(Path(self.path), config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        if override := self._configs.choosers.get(config_path):
            chooser = OmegaConf.create({"defaults": [_SELF, override]})
            return ConfigResult(self.provider, self.full_path(), chooser, {"package": _GLOBAL})
        config = self._configs.load(config_path)
        assert config
        content = OmegaConf.create({"defaults": config.defaults, **config.content})
        return ConfigResult(self.provider, self.full_path(), content, {"package": config.package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        paths = [path for path in Path(self.path, config_path).iterdir() if not path.name.startswith(".")]
        names = set()
        if results_filter != ObjectType.CONFIG:
            names |= {path.name for path in paths if self.is_group(str(path.relative_to(self.path)))}
        if results_filter != ObjectType.GROUP:
            names |= {path.stem for path in paths if path.suffix in _SUFFIXES and path.is_file()}
        return sorted(names)
