"""The keys of a config and their parsers, and the Trial that a config describes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainperf import conf
from trainperf._utils import values
from trainperf._utils.values import Parser, integer, optional, parsers
from trainperf.config.model_names import check_model_name
from trainperf.config.resolve import Origins
from trainperf.errors import ConfigError, error_at
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.settings import PARSERS, Settings

CONF = Path(conf.__file__).parent
GROUPS = ("recipe", "data", "preset")
RECIPES_PACKAGE = "trainperf.recipes."
# The keys under `recipe` that trainperf reads itself. Any others are arguments of the recipe's function.
RECIPE_DEFAULTS: dict[str, Any] = {"metric": None, "goal": None, "blocks": None, "trainer": {}}
RECIPE_FIELDS = (*RECIPE_DEFAULTS, "name", "target", "args")
COMMAND_RECIPE_KEYS = ("metric", "goal", "blocks")
# What a sweeper plugin optimizes. It belongs to the sweep, and so is no part of a Trial.
OPTIMIZED_METRIC = "optimized_metric"


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError("use keys below it, as in +recipe.args.width=64.")
    return value


TOP_LEVEL = PARSERS | parsers(Options) | {OPTIMIZED_METRIC: optional(values.names)}
GROUP_KEYS: dict[str, dict[str, Parser]] = {
    "recipe": {
        "name": values.text,
        "target": optional(values.target),
        "args": _mapping,
        "trainer": _mapping,
        "metric": optional(values.text),
        "goal": optional(values.choice("max", "min")),
        "blocks": optional(values.names),
        "model": optional(values.text),
        "size": values.choice("tiny", "small", "medium", "gpt2"),
        "lr": optional(values.number()),
        "weight_decay": values.number(),
        **dict.fromkeys(("width", "depth", "heads"), integer(1)),
    },
    "data": {
        "name": values.text,
        "root": optional(values.existing_path),
        "encoding": optional(values.text),
        "val_bytes": optional(integer(1)),
        "layout": optional(values.choice("auto", "classes")),
        **dict.fromkeys(("size", "samples", "classes"), integer(1)),
        **dict.fromkeys(("val_fraction", "min_area"), values.number(most=1)),
        **dict.fromkeys(("flip", "skip_unreadable"), values.boolean),
    },
}


def built_in(group: str) -> dict[str, Path]:
    """The options of one of our config groups, with their files."""
    return {file.stem: file for file in sorted(CONF.glob(f"{group}/*.yaml"))}


def is_built_in(recipe: Mapping[str, Any]) -> bool:
    return str(recipe.get("target")).startswith(RECIPES_PACKAGE)


def parse_values(config: Mapping[str, Any], places: Mapping[str, str], is_resolved: bool = True) -> dict[str, Any]:
    """The canonical value of each dotted key that has a parser. Until it is resolved, an interpolation is skipped."""
    if missing := [key for key in (*TOP_LEVEL, *GROUP_KEYS) if key not in config]:
        raise ConfigError(f"{missing[0]} cannot be deleted from the config. Leave it at its default instead.")
    parsed = {}
    for key, value, parse in _keys_with_parsers(config):
        if is_resolved or ("${" not in str(value) and value != "???"):
            try:
                parsed[key] = values.parse_value(key, value, parse)
            except ConfigError as error:
                raise error_at(places, key, error) from None
    return parsed


def _keys_with_parsers(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, Parser]]:
    """A recipe of the user's may give any meaning to its own keys, so those are not parsed."""
    yield from ((key, config[key], parse) for key, parse in TOP_LEVEL.items())
    yield from ((group, config[group], _mapping) for group in GROUP_KEYS)
    for group, known in GROUP_KEYS.items():
        for key, value in config[group].items():
            if key in known and (is_built_in(config["recipe"]) or (group == "recipe" and key in RECIPE_FIELDS)):
                yield f"{group}.{key}", value, known[key]


def to_trial(config: Mapping[str, Any], origins: Origins, command: list[str] | None) -> Trial:
    """`config` is resolved. A setting that is None in it was not given."""
    parsed = parse_values(config, origins.places)
    if parsed["checkpoint"]:
        parsed["checkpoint"] = values.parse_value("checkpoint", parsed["checkpoint"], values.existing_path)
    if parsed.get("recipe.model") and "recipe.model" in origins.user_keys:
        try:
            check_model_name(parsed["recipe.model"])
        except ConfigError as error:
            raise error_at(origins.places, "recipe.model", error) from None
    recipe, data = ({k: parsed.get(f"{group}.{k}", v) for k, v in config[group].items()} for group in GROUP_KEYS)
    if command:
        workload = Recipe.for_command(command, **{key: recipe.get(key) for key in COMMAND_RECIPE_KEYS})
    else:
        workload = _to_recipe(recipe, data)
    return Trial(
        recipe=workload,
        settings=Settings(**{key: parsed[key] for key in PARSERS}),
        options=Options(**{key: parsed[key] for key in parsers(Options)}),
    )


def _to_recipe(recipe: dict[str, Any], data: dict[str, Any]) -> Recipe:
    fields: dict[str, Any] = {"name": "custom"} | {key: recipe.pop(key) for key in RECIPE_FIELDS if key in recipe}
    if not fields.get("target"):
        raise ConfigError("recipe=custom needs the function that builds your model: recipe.target=train.py:build.")
    if fields["name"] == "custom":
        return Recipe(**fields)
    if is_built_in(fields) and data.get("name") == "image_folder" and not data.get("root"):
        raise ConfigError("data=image_folder needs the folder: data.root=PATH.")
    return Recipe(**fields | {"args": recipe | fields.get("args", {}) | {"data": data}})
