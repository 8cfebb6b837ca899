"""Read a settings file or a preset, without Hydra."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainperf._utils import machine
from trainperf._utils.values import choice, parse_value
from trainperf.errors import ConfigError, error_at

FILE_VERSION = 1
# `tune` writes one of these only with `guard=strict`, unless the user gave it.
LOWER_PRECISIONS = ("bf16", "fp16", "tf32")


@dataclass(frozen=True)
class TunedFile:
    """The file from `tune` that some of the settings come from. `core/scope.py` says which runs get those."""

    path: str
    keys: tuple[str, ...]  # those that have not been given by name since
    workload: dict[str, Any] | None  # see `records/shapes.py`


def read_settings(
    source: Path | Mapping[str, Any],
    overrides: Mapping[str, Any],
    parse: Callable[[str, Any], Any],
    defaults: Mapping[str, Any],
) -> dict[str, Any]:
    """The checked values of a flat settings file or its content, with overrides over them.

    In the file and in the overrides alike, `preset` stands for the preset's settings, and the keys beside it win.
    For a file that `tune` wrote, the key `_tuned` holds a TunedFile.
    """
    # Only now, since the environment of a command may have no PyYAML.
    from trainperf._utils import config_limits
    from trainperf._utils.yaml_file import YamlFile, read_yaml

    file = read_yaml(source) if isinstance(source, Path) else YamlFile(Path("The settings file"), "", dict(source), {})
    content, overrides = strip_header(file.content, file.path), dict(overrides)
    config_limits.check_values([content, overrides])
    from_file: dict[str, Any] = {}
    by_name: dict[str, Any] = {}
    for loaded, layer, places in ((from_file, content, file.places), (by_name, overrides, {})):
        if keys := [key for key, value in layer.items() if "${" in str(value)]:
            from trainperf._utils import interpolation  # only now: training has no other use for OmegaConf

            unresolved = dict(defaults) | content | overrides | {key: layer[key] for key in keys}
            layer = layer | interpolation.resolve(unresolved, keys, places)
        for key in sorted(layer, key=lambda key: key != "preset"):
            try:
                if key == "preset":
                    loaded |= read_settings(preset_file(layer[key]), {}, parse, defaults)
                else:
                    loaded[key] = parse(key, layer[key])
            except ConfigError as error:
                raise error_at(places, key, error) from None
    if "tuned_for" in file.content:
        from_file["_tuned"] = TunedFile(str(file.path), tuple(from_file), file.content.get("workload"))
    return overridden(from_file, by_name)


def overridden(given: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if not (tuned := given.get("_tuned")):
        return given | changes
    if "precision" in changes and "guard" in tuned.keys and given.get("guard") == "strict":
        given = {key: value for key, value in given.items() if key != "guard"}  # it was for the file's precision
    keys = tuple(key for key in tuned.keys if key in given and key not in changes)
    return given | {"_tuned": dataclasses.replace(tuned, keys=keys)} | changes


def conf_folder() -> Path:
    """Found without importing `trainperf.conf`, which would load Hydra."""
    spec = find_spec("trainperf.conf")
    if not (spec and spec.origin):
        raise ConfigError("This clone of trainperf is not installed. Run `pip install --no-deps -e .` in it.")
    return Path(spec.origin).parent


def preset_file(name: Any) -> Path:
    files = {file.stem: file for file in sorted(conf_folder().glob("preset/*.yaml"))}
    return files[parse_value("preset", name, choice(*files))]


def strip_header(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Check a settings file's version and the hardware that it was tuned for, and return its other keys."""
    rest = dict(content)
    version = rest.pop("version", FILE_VERSION)
    if str(version) != str(FILE_VERSION):
        raise ConfigError(f"{path} has version {version}, and this trainperf reads {FILE_VERSION}. Upgrade trainperf.")
    if "tuned_for" not in rest:
        return rest
    if (tuned_for := rest.pop("tuned_for")) and tuned_for != (here := machine.hardware()):
        warnings.warn(f"{path} was tuned for {tuned_for}, and this is {here}. Tune again here.", stacklevel=3)
    # Files from before the guard have no `workload`, and nothing but a short run speaks for their precision.
    if "workload" not in rest and rest.get("precision") in LOWER_PRECISIONS:
        rest.setdefault("guard", "strict")
    if not isinstance(rest.pop("workload", None), Mapping | None):
        raise ConfigError(f"{path}: workload is not as `trainperf tune` wrote it. Set it to null, or tune again.")
    return rest
