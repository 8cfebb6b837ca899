"""The keys of a config and their parsers, and the Trial that a config describes."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainperf import conf
from trainperf._utils import values
from trainperf._utils.values import Parser, integer, optional, parsers
from trainperf._utils.yaml_file import read_yaml
from trainperf.config.model_names import IMAGE_CLASSIFIERS, check_model_name
from trainperf.config.resolve import Origins
from trainperf.errors import ConfigError, error_at
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.settings import PARSERS, Settings

CONF = Path(conf.__file__).parent
GROUPS = ("recipe", "data", "preset")
# A recipe takes these through an interpolation. No option is chosen by default, so the names are free for other uses.
OPTIMIZATION_GROUPS = ("optimizer", "scheduler")
RECIPES_PACKAGE = "trainperf.recipes."
# The keys under `recipe` that trainperf reads itself. Any others are arguments of the recipe's function.
RECIPE_FIELDS = (*conf.RECIPE_DEFAULTS, "name", "target", "args")
HYDRA_FIELDS = ("_target_", "_recursive_", "_convert_")
COMMAND_RECIPE_KEYS = ("metric", "goal", "blocks")
OPTIMIZED_METRIC = conf.OPTIMIZED_METRIC


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError("use keys below it, as in +recipe.args.width=64.")
    return value


def class_config(value: Any) -> dict[str, Any] | None:
    """An `optimizer` or `scheduler` without a `_target_` is a key of the user's own, which no recipe takes."""
    return value if isinstance(value, dict) and "_target_" in value else None


TOP_LEVEL = PARSERS | parsers(Options) | {OPTIMIZED_METRIC: optional(values.names)}
_BY_TYPE: dict[type, Parser] = {bool: values.boolean, int: integer(0), float: values.number()}
# A key that is not here is checked by the type of its default, in its option's file.
GROUP_KEYS: dict[str, dict[str, Parser]] = {
    "recipe": {
        "name": values.text,
        "target": optional(values.target),
        "args": _mapping,
        "trainer": _mapping,
        "metric": optional(values.text),
        "goal": optional(values.choice("max", "min")),
        "blocks": optional(values.names),
        **dict.fromkeys(OPTIMIZATION_GROUPS, class_config),
        "model": optional(values.text),
        "size": values.choice("tiny", "small", "medium", "gpt2"),
        "lr": optional(values.number()),
        **dict.fromkeys(("weight_decay", "lora_alpha"), values.number()),
        "pretrained": values.boolean,
        **dict.fromkeys(("width", "depth", "heads", "max_new_tokens"), integer(1)),
    },
    "data": {
        "name": values.text,
        "root": optional(values.existing_path),
        "encoding": optional(values.text),
        "val_bytes": optional(integer(1)),
        "layout": optional(values.choice("auto", "classes")),
        "batch_size": optional(integer(1)),
        **dict.fromkeys(("size", "samples", "classes"), integer(1)),
        **dict.fromkeys(("val_fraction", "min_area"), values.number(most=1)),
        **dict.fromkeys(("flip", "skip_unreadable"), values.boolean),
    },
}


@functools.cache
def built_in(group: str) -> dict[str, dict[str, Any]]:
    """The options of one of our config groups, with their keys."""
    contents = {file.stem: read_yaml(file).content for file in sorted(CONF.glob(f"{group}/*.yaml"))}
    return {name: {key: value for key, value in keys.items() if key != "defaults"} for name, keys in contents.items()}


def is_built_in(recipe: Mapping[str, Any]) -> bool:
    return str(recipe.get("target")).startswith(RECIPES_PACKAGE) and not has_own_target(recipe)


def has_own_target(keys: Mapping[str, Any]) -> bool:
    """Whether the `_target_` of a recipe or of data is the user's."""
    return not str(keys.get("_target_", RECIPES_PACKAGE)).startswith(RECIPES_PACKAGE)


def declared_keys(group: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the chosen recipe or data, with their defaults. Empty if it is the user's, which may have any."""
    recipe, keys = config["recipe"], config[group]
    if group == "recipe":
        files = [file for file in built_in(group).values() if file["target"] == keys.get("target")]
        return files[0] if files and is_built_in(recipe) else {}
    is_ours = (is_built_in(recipe) or has_own_target(recipe)) and not has_own_target(keys)
    return built_in(group).get(str(keys.get("name")), {}) if is_ours else {}


def recipe_name(recipe: Mapping[str, Any], origins: Origins) -> str:
    """A recipe without a name goes by its file's, unless it is only a function and its `args`."""
    is_custom = not has_own_target(recipe) and recipe.keys() <= {*RECIPE_FIELDS, *HYDRA_FIELDS}
    return str(recipe.get("name") or ("custom" if is_custom else origins.choices.get("recipe") or "recipe"))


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
        declared = declared_keys(group, config)
        for key, value in config[group].items():
            parse = known.get(key) or _BY_TYPE.get(type(declared.get(key)))
            if parse and (key in declared or (group == "recipe" and key in RECIPE_FIELDS)):
                yield f"{group}.{key}", value, optional(parse) if declared.get(key, "") is None else parse


def to_trial(config: Mapping[str, Any], origins: Origins, command: list[str] | None) -> Trial:
    """`config` is resolved. A setting that is None in it was not given."""
    parsed = parse_values(config, origins.places)
    if parsed["checkpoint"]:
        parsed["checkpoint"] = values.parse_value("checkpoint", parsed["checkpoint"], values.existing_path)
    if (
        parsed.get("recipe.model")
        and "recipe.model" in origins.user_keys
        and parsed["recipe.target"] in IMAGE_CLASSIFIERS
    ):
        try:
            check_model_name(parsed["recipe.model"])
        except ConfigError as error:
            raise error_at(origins.places, "recipe.model", error) from None
    recipe, data = ({k: parsed.get(f"{group}.{k}", v) for k, v in config[group].items()} for group in GROUP_KEYS)
    if command:
        workload = Recipe.for_command(command, **{key: recipe.get(key) for key in COMMAND_RECIPE_KEYS})
    else:
        workload = _to_recipe(recipe, data, origins)
    return Trial(
        recipe=workload,
        settings=Settings(**{key: parsed[key] for key in PARSERS}),
        options=Options(**{key: parsed[key] for key in parsers(Options)}),
    )


def _to_recipe(recipe: dict[str, Any], data: dict[str, Any], origins: Origins) -> Recipe:
    fields = {key: recipe[key] for key in RECIPE_FIELDS if key in recipe}
    fields["name"] = recipe_name(recipe, origins)
    if has_own_target(recipe):
        fields |= {"target": ":".join(str(recipe["_target_"]).rsplit(".", 1)), "instantiates": True}
    elif data.get("_target_") == built_in("data").get(str(data.get("name")), {}).get("_target_"):
        data.pop("_target_", None)  # the name says as much, in labels and in MLflow
    if not fields.get("target"):
        raise ConfigError("recipe=custom needs the function that builds your model: recipe.target=train.py:build.")
    if fields["name"] == "custom" and not has_own_target(recipe):
        return Recipe(**fields)
    if is_built_in(recipe) and data.get("name") == "image_folder" and not data.get("root"):
        raise ConfigError("data=image_folder needs the folder: data.root=PATH.")
    args = {key: value for key, value in recipe.items() if key not in (*RECIPE_FIELDS, *HYDRA_FIELDS)}
    args |= fields.get("args", {})
    is_chosen = "recipe/default_data" in origins.choices or any(k.split(".")[0] == "data" for k in origins.user_keys)
    if is_chosen or is_built_in(recipe):
        args["data"] = data
    else:
        fields["fallback_data"] = data
    fields["args"] = args
    return Recipe(**fields)
