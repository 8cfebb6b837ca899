"""Check a composed config, without loading torch, and turn it into a Trial."""

import functools
import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainperf import conf
from trainperf._utils import values
from trainperf._utils.values import Parser, optional, parse_key, parsers, whole
from trainperf.errors import ConfigError, did_you_mean
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.settings import PARSERS, Settings

GROUPS = ("recipe", "data", "preset")
RECIPES = "trainperf.recipes."
# The keys that every recipe has, and that are trainperf's and not arguments of its function.
COMMON: dict[str, Any] = {"metric": None, "goal": None, "blocks": None, "trainer": {}}
RECIPE_FIELDS = (*COMMON, "name", "target", "args")
FOR_COMMANDS = ("metric", "goal", "blocks")


def _names(value: Any) -> list[str]:
    return [values.text(name) for name in (value if isinstance(value, list) else [value])]


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError("use keys below it, as in +recipe.args.width=64.")
    return value


def _fraction(value: Any) -> float:
    if (number := values.number(value)) > 1:
        raise ValueError("use a number from 0 to 1.")
    return number


@functools.cache
def _model_names(package: str) -> frozenset[str]:
    """What its `list_models` gives, read from the source so that a typo is refused without loading torch."""
    spec = importlib.util.find_spec(package)
    files = Path(spec.origin).parent.glob("models/*.py") if spec and spec.origin else ()
    pattern = re.compile(r"^@register_model\b.*\n(?:(?!def ).*\n)*?def (\w+)", re.MULTILINE)
    return frozenset(name for file in files for name in pattern.findall(file.read_text(encoding="utf-8")))


def _model(value: Any) -> str:
    name = values.text(value)
    if name in _model_names("torchvision") or name.removeprefix("timm/").partition(".")[0] in _model_names("timm"):
        return name
    advice = did_you_mean(name, _model_names("torchvision") | _model_names("timm"))
    if not _model_names("timm"):
        raise ValueError(f"torchvision has no such model, and timm is not installed (the `timm` extra).{advice}")
    raise ValueError(f"neither torchvision nor timm has such a model.{advice}")


# What a sweeper plugin optimizes. It belongs to the sweep, and so is no part of a Trial.
OPTIMIZED = "optimized_metric"
TOP_LEVEL = PARSERS | parsers(Options) | {OPTIMIZED: optional(_names)}
GROUP_KEYS: dict[str, dict[str, Parser]] = {
    "recipe": {
        "name": values.text,
        "target": optional(values.target),
        "args": _mapping,
        "trainer": _mapping,
        "metric": optional(values.text),
        "goal": optional(values.choice("max", "min")),
        "blocks": optional(_names),
        "model": optional(_model),
        "size": values.choice("tiny", "small", "medium", "gpt2"),
        "lr": optional(values.number),
        "weight_decay": values.number,
        **dict.fromkeys(("width", "depth", "heads"), whole(1)),
    },
    "data": {
        "name": values.text,
        "root": optional(values.existing_path),
        "encoding": optional(values.text),
        "val_bytes": optional(whole(1)),
        "layout": optional(values.choice("auto", "classes")),
        **dict.fromkeys(("size", "samples", "classes"), whole(1)),
        **dict.fromkeys(("val_fraction", "min_area"), _fraction),
        **dict.fromkeys(("flip", "skip_unreadable"), values.flag),
    },
}


def built_in(group: str) -> dict[str, Path]:
    """The options of one of our config groups, with their files."""
    return {file.stem: file for file in sorted(Path(conf.__file__).parent.glob(f"{group}/*.yaml"))}


def is_built_in(recipe: Mapping[str, Any]) -> bool:
    return str(recipe.get("target")).startswith(RECIPES)


def check_values(config: Mapping[str, Any], places: Mapping[str, str]) -> None:
    """Refuse a bad value, with the file and line that `places` has for its key. Interpolations are left for later."""
    if missing := [key for key in (*TOP_LEVEL, *GROUP_KEYS) if key not in config]:
        raise ConfigError(f"{missing[0]} cannot be deleted from the config. Leave it at its default instead.")
    for key, value, parse in _parsers_for(config):
        if "${" not in str(value) and value != "???":
            try:
                values.parsed(key, value, parse)
            except ConfigError as error:
                raise ConfigError(f"{places[key]}: {error}" if key in places else str(error)) from None


def _parsers_for(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, Parser]]:
    yield from ((key, config[key], parse) for key, parse in TOP_LEVEL.items())
    yield from ((group, config[group], _mapping) for group in GROUP_KEYS)
    for group, known in GROUP_KEYS.items():
        for key, value in config[group].items():
            if key in known and (is_built_in(config["recipe"]) or (group == "recipe" and key in RECIPE_FIELDS)):
                yield f"{group}.{key}", value, known[key]


def to_trial(config: Mapping[str, Any], command: list[str] | None = None) -> Trial:
    """`config` is resolved, and its keys are checked. A setting that is None in it was not given."""
    top = {key: parse_key(key, config[key], TOP_LEVEL) for key in TOP_LEVEL}
    if top["checkpoint"]:
        top["checkpoint"] = values.parsed("checkpoint", top["checkpoint"], values.existing_path)
    return Trial(
        recipe=_command_recipe(config, command) if command else _recipe(config),
        settings=Settings(**{key: top[key] for key in PARSERS}),
        options=Options(**{key: top[key] for key in parsers(Options)}),
    )


def _command_recipe(config: Mapping[str, Any], command: list[str]) -> Recipe:
    fields = {key: parse_key(key, config["recipe"].get(key), GROUP_KEYS["recipe"], "recipe.") for key in FOR_COMMANDS}
    return Recipe.for_command(command, **fields)


def _recipe(config: Mapping[str, Any]) -> Recipe:
    is_ours = is_built_in(config["recipe"])
    # A recipe from the user's own config folder may have keys of its own.
    recipe = {
        key: parse_key(key, value, GROUP_KEYS["recipe"], "recipe.") if is_ours or key in RECIPE_FIELDS else value
        for key, value in config["recipe"].items()
    }
    fields = {key: recipe.pop(key) for key in RECIPE_FIELDS if key in recipe}
    if not fields.get("target"):
        raise ConfigError("recipe=custom needs the function that builds your model: recipe.target=train.py:build.")
    fields.setdefault("name", "custom")
    if fields["name"] == "custom":
        return Recipe(**fields)
    data = dict(config["data"])
    if is_ours:
        data = {key: parse_key(key, value, GROUP_KEYS["data"], "data.") for key, value in data.items()}
        if data.get("name") == "image_folder" and not data.get("root"):
            raise ConfigError("data=image_folder needs the folder: data.root=PATH.")
    return Recipe(**fields | {"args": recipe | fields.get("args", {}) | {"data": data}})
