"""The user's config folders, as a config source for Hydra.

Unlike Hydra's own source, it reads `.yml` files, gives errors with line numbers, takes only a folder that holds YAML
for a group, and lays each file over trainperf's defaults.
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

from trainperf._utils.files import expanded
from trainperf._utils.interpolation import cause_of
from trainperf._utils.yaml_file import YamlFile, read_yaml
from trainperf.config import schema
from trainperf.config.defaults_list import BASE, GLOBAL, OURS, SELF, over_our_defaults
from trainperf.errors import ConfigError, did_you_mean, error_at
from trainperf.settings_file import strip_header

_SUFFIXES = (".yaml", ".yml")
# Hydra would overlook this line below another comment, and would refuse a comment such as `# @author A B`.
_PACKAGE = re.compile(r"(?:[ \t]*(?:#.*|---)?\r?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


@dataclass
class UserConfig:
    """One file, as Hydra gets it."""

    file: YamlFile
    package: str | None
    content: dict[str, Any]
    defaults: list[Any]
    choices: dict[str, str] = field(default_factory=dict)  # the file and line where it chooses each group's option


class UserConfigs:
    """The folders and the primary config that a command line names. The primary config's folder is searched first."""

    def __init__(self, config_dir: str | None, config_name: str | None, config_path: str | None) -> None:
        given = {"--config-path": config_path, "--config-dir": config_dir}
        for flag, folder in given.items():
            if folder and not expanded(folder).is_dir():
                raise ConfigError(f"{flag} {folder} is not a folder.")
        self.folders = [expanded(folder) for folder in given.values() if folder]
        self.primary: Path | None = None
        self.primary_name = BASE
        self.plain_keys: set[str] = set()  # keys that an override sets, though a folder has the same name
        self.generated: dict[str, Any] = {}  # configs that are not files, by name
        self._loaded: dict[Path, UserConfig] = {}
        if config_name or config_path:
            self.primary = _find_primary(
                config_name or BASE, [*self.folders, Path()] if config_name else self.folders[:1]
            )
        elif config_dir and (unread := _file_in(self.folders[0], BASE)):
            warnings.warn(f"{unread} is not read. To use it, add --config-name {BASE}.", stacklevel=2)
        if primary := self.primary:
            self.folders = list(dict.fromkeys([primary.parent, *self.folders]))
            self.primary_name = primary.stem if _file_in(primary.parent, primary.stem) == primary else primary.name

    def __deepcopy__(self, _: Any) -> "UserConfigs":
        return self  # Hydra copies its sources for each composition

    def file(self, folder: Path, name: str) -> Path | None:
        return self.primary if name == self.primary_name else _file_in(folder, name)

    def load(self, name: str, more_folders: list[Path] | None = None) -> UserConfig | None:
        """None for a config that is not the user's."""
        files = (self.file(folder, name) for folder in self.folders + (more_folders or []))
        if (path := next(filter(None, files), None)) and path not in self._loaded:
            self._loaded[path] = self._adapt(read_yaml(path), name.rpartition("/")[0])
        return self._loaded[path] if path else None

    def place_of(self, option: str) -> str | None:
        """The file and line that ask for a config of this name."""
        mention = re.compile(rf"^[^#\n]*(?<![\w.-]){re.escape(option)}(?![\w.-])", re.MULTILINE)
        for file in (config.file for config in self._loaded.values()):
            if match := mention.search(file.text):
                return f"{file.path}, line {len(file.text[: match.end()].splitlines())}"
        return None

    def _adapt(self, file: YamlFile, group: str) -> UserConfig:
        try:  # unlike PyYAML, OmegaConf reads 1e-3 as a number and a date as text
            content: Any = OmegaConf.to_container(OmegaConf.create(file.text if file.content else ""))
        except OmegaConfBaseException as error:
            raise ConfigError(f"{file.places.get(str(error.full_key), file.path)}: {cause_of(error)}") from None
        is_primary = file.path == self.primary
        header = None if is_primary else _PACKAGE.match(file.text)
        # These groups have no keys of their own, so their files can only mean top-level keys.
        package = header[1] if header else GLOBAL if group == "preset" or group in schema.TOP_LEVEL else None
        defaults = content.pop("defaults", None) or []
        if not isinstance(defaults, list):
            raise error_at(file.places, "defaults", "defaults is a list, with lines such as `- recipe: vit`.")
        defaults += [] if SELF in defaults else [SELF]
        if not is_primary and package != GLOBAL and (package or group):
            return UserConfig(file, package, content, defaults)
        if isinstance(content.get("experiment"), int | float):  # a name such as 007 or 1.10 stays as it is typed
            content["experiment"] = yaml.load(file.text, yaml.BaseLoader).get("experiment", content["experiment"])
        content = strip_header(content, file.path)
        defaults = [entry for entry in defaults if entry not in (OURS, f"/{OURS}")]  # it is always included
        # Unless the user has another file of that name, `config` means our defaults, which are always included.
        if all(self.file(folder, BASE) in (None, file.path, self.primary) for folder in self.folders):
            defaults = [entry for entry in defaults if entry != f"/{BASE}" and (entry != BASE or group)]
        defaults, choices = over_our_defaults(defaults, content, file.places, group, is_primary, self.generated)
        return UserConfig(file, package, content, defaults, choices)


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
def _holds_configs(folder: Path, _mtime: int) -> bool:
    """Cached, since a folder `data` beside a settings file may hold a million images."""
    return any(path.suffix in _SUFFIXES for path in folder.glob("*.y*ml"))


class UserConfigSource(ConfigSource):
    current: ClassVar[UserConfigs]  # Hydra makes its sources itself, and passes them only a path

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
        return config_path in self._configs.generated or bool(self._configs.file(Path(self.path), config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        if generated := self._configs.generated.get(config_path):
            return ConfigResult(self.provider, self.full_path(), OmegaConf.create(generated), {"package": GLOBAL})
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
