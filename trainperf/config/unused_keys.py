"""Refuse a key that nothing would read, since the user would believe that it had changed the training."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainperf._utils.yaml_file import leaves
from trainperf.config import schema
from trainperf.config.resolve import Origins
from trainperf.errors import did_you_mean, error_at

# The leading dots and the path of a key that an interpolation refers to.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?(\.*)([\w.-]+)")


def check_keys(config: dict[str, Any], origins: Origins, command: list[str] | None) -> None:
    """Everything that can be refused before interpolations are resolved."""
    for key in sorted(origins.user_keys) if command else ():
        check_allowed_with_command(key, origins.places)
    schema.parse_values(config, origins.places, is_resolved=False)
    for key, reason in _unused(config, origins):
        raise error_at(origins.places, key, reason)


def check_allowed_with_command(key: str, places: Mapping[str, str]) -> None:
    group, _, inner = key.partition(".")
    is_workload = group in (*schema.GROUP_KEYS, *schema.OPTIMIZATION_GROUPS)
    if is_workload and not (group == "recipe" and inner in schema.COMMAND_RECIPE_KEYS):
        problem = f"{key} cannot go with a command, which brings its own model and data."
        raise error_at(places, key, f"{problem} Put the command's own arguments after the --.")


def unknown_key_message(key: str, config: Mapping[str, Any]) -> str:
    """`config` tells which keys the chosen recipe and data have."""
    group, _, inner = key.partition(".")
    if inner and group in schema.GROUP_KEYS:
        name = config[group].get("name")
        if group == "recipe" and name == "custom":
            return f"Unknown key {key}. Arguments of your function go in +recipe.args.{inner}."
        known = [f"{group}.{other}" for other in config[group] if other != inner]
        return f"Unknown key {key} for {group}={name}.{did_you_mean(key, known)}"
    if inner in ("lr", "weight_decay") and group == "optimizer":
        return f"Unknown key {key}. Did you mean recipe.{inner}?"
    if inner and group in schema.OPTIMIZATION_GROUPS:
        if schema.class_config(config.get(group)):
            return f"Unknown key {key}. Another argument of its class needs a plus sign: +{key}=..."
        return f"{key} needs an option to be chosen first: {group}={'|'.join(schema.built_in(group))}."
    files = [(name, keys) for name in schema.GROUP_KEYS for keys in schema.built_in(name).values()]
    dotted = list({f"{name}.{inner}": 0 for name, keys in (*schema.GROUP_KEYS.items(), *files) for inner in keys})
    if nested := [name for name in dotted if name.endswith(f".{key}")]:
        return f"Unknown key {key}. Did you mean {' or '.join(nested)}?"
    known = [*schema.TOP_LEVEL, *schema.GROUPS, *schema.OPTIMIZATION_GROUPS, *dotted]
    return f"Unknown key {key}.{did_you_mean(key, known)}"


def _unused(config: Mapping[str, Any], origins: Origins) -> Iterator[tuple[str, str]]:
    """Each key that nothing would read, with the reason."""
    text = str(config)
    for group in (group for group in schema.OPTIMIZATION_GROUPS if not schema.class_config(config.get(group))):
        text = text.replace(f"${{oc.select:{group},null}}", "") if schema.is_built_in(config["recipe"]) else text
    references = set(_REFERENCE.findall(text))

    def is_referenced(key: str) -> bool:
        return any(f".{path}." in f".{key}." if dots else f"{key}.".startswith(f"{path}.") for dots, path in references)

    for top, content in config.items():
        if top not in schema.TOP_LEVEL and top not in schema.GROUP_KEYS:
            for key in (key for key, _ in leaves({top: content}) if not is_referenced(key)):
                yield key, _why_unknown(key, str(top), config, origins)
    for group in schema.OPTIMIZATION_GROUPS:
        if origins.choices.get(group) and not isinstance(config.get(group), dict):
            yield group, f"{group} is a config group, and your key of that name would undo the choice. Rename the key."
    recipe = config["recipe"]
    if schema.recipe_name(recipe, origins) == "custom" and not schema.has_own_target(recipe):
        for key in (f"recipe.{key}" for key in recipe if key not in (*schema.RECIPE_FIELDS, *schema.HYDRA_FIELDS)):
            if not is_referenced(key):
                yield key, unknown_key_message(key, config)
        reads_data = any(path.partition(".")[0] == "data" for _, path in references)
        for key in sorted(key for key in origins.user_keys if key.partition(".")[0] == "data"):
            if not (reads_data if key == "data" else is_referenced(key)):
                yield key, f"{key} cannot go with recipe=custom, whose function makes the data. Use +recipe.args.NAME=."
    elif schema.is_built_in(recipe):
        yield from _unused_by_built_in(config, origins)


def _why_unknown(key: str, top: str, config: Mapping[str, Any], origins: Origins) -> str:
    group, _, inner = top.partition(".")
    if group in schema.GROUP_KEYS:
        return f"{top} is not read as a nested key. Write `{inner}:` indented below `{group}:`."
    if top in schema.OPTIMIZATION_GROUPS and "_target_" in str(config[top]):
        return f"This recipe takes no {top}. A recipe that does has the key `{top}: ${{oc.select:{top},null}}`."
    if key != top and origins.choices.get(top):
        return f"Unknown key {key}. To set top-level keys, a file of the group {top} starts with `# @package _global_`."
    return unknown_key_message(key, config)


def _unused_by_built_in(config: Mapping[str, Any], origins: Origins) -> Iterator[tuple[str, str]]:
    recipe, recipes = config["recipe"], schema.built_in("recipe")
    name, trained = str(recipe.get("name")), recipe["target"].removeprefix(schema.RECIPES_PACKAGE).partition(":")[0]
    # A file in the user's own recipe group may name its variant of our recipe as it likes.
    is_true = recipes.get(name, {}).get("target") == recipe["target"]
    if not is_true and (name in recipes or origins.choices.get("recipe") in recipes):
        way_out = f"recipe={name}" if name in recipes else f"one with recipe=NAME: {', '.join(recipes)}"
        yield "recipe.name", f"recipe.name={name} would only label the recipe {trained}. Choose {way_out}."
    for group, shared in (("recipe", schema.RECIPE_FIELDS), ("data", ())):
        declared = schema.declared_keys(group, config)
        for key in (f"{group}.{key}" for key in config[group] if declared and key not in (*declared, *shared)):
            yield key, unknown_key_message(key, config)
    for group in schema.OPTIMIZATION_GROUPS:
        if f"recipe.{group}" in origins.user_keys and isinstance(recipe.get(group), str) and "${" not in recipe[group]:
            yield f"recipe.{group}", f"recipe.{group} takes no name: choose from the group, as {group}={recipe[group]}."
    for key in ("lr", "weight_decay"):
        is_given_twice = {f"recipe.{key}", f"optimizer.{key}"} <= origins.user_keys
        if is_given_twice and schema.class_config(config.get("optimizer")):
            yield f"recipe.{key}", f"recipe.{key} and optimizer.{key} set the same argument. Give only one."
    for key in sorted(key for key in origins.user_keys if key.startswith("recipe.args.")):
        twin = "data" if key.split(".")[2] == "data" else key.replace(".args.", ".", 1)
        if twin in origins.user_keys or twin == "data":
            yield key, f"{key} and {twin} set the same argument. Give only {twin}."
