"""No key is ignored silently: one that would change what the user believes was trained is refused, others are named."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trainperf._utils.yaml_file import leaves, read_yaml
from trainperf.config import schema
from trainperf.errors import ConfigError, did_you_mean
from trainperf.records.trial import Options

if TYPE_CHECKING:
    from trainperf.config.compose import Composer, Point

# The options that only some commands read.
_READ_BY = {
    "budget": ("bench", "diagnose", "tune"),
    "objective": ("tune",),
    "tolerance": ("tune",),
    "resume": ("run", "tune"),
    "save": ("run", "tune"),
    "check": ("run", "tune"),
}
# The keys of Hydra's that take effect though Hydra itself launches no job.
_HYDRAS_IN_USE = re.compile(r"hydra[./](mode|searchpath|sweeper|job\.(name|env_set|env_copy|config))\b")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?(\.*)([\w.-]+)")
_OWN_NETWORK = ("width", "depth", "heads")


def unknown_key(key: str, config: Mapping[str, Any] | None = None) -> str:
    """`config` tells which keys the chosen recipe and data have."""
    group = key.partition(".")[0]
    if config and group != key and group in schema.GROUP_KEYS:
        name = config[group].get("name")
        if group == "recipe" and name == "custom":
            return f"Unknown key {key}. Arguments of your function go in +recipe.args.{key.partition('.')[2]}."
        known = [f"{group}.{inner}" for inner in config[group] if f"{group}.{inner}" != key]
        return f"Unknown key {key} for {group}={name}.{did_you_mean(key, known)}"
    dotted = [f"{name}.{inner}" for name, keys in schema.GROUP_KEYS.items() for inner in keys]
    if nested := [name for name in dotted if name.endswith(f".{key}")]:
        return f"Unknown key {key}. Did you mean {' or '.join(nested)}?"
    return f"Unknown key {key}.{did_you_mean(key, [*schema.TOP_LEVEL, *schema.GROUPS, *dotted])}"


def refuse_with_command(key: str) -> None:
    group, _, inner = key.partition(".")
    if group in schema.GROUP_KEYS and not (group == "recipe" and inner in schema.FOR_COMMANDS):
        raise ConfigError(
            f"{key} cannot go with a command, which brings its own model and data. "
            "Put the command's own arguments after the --."
        )


def refused(config: Mapping[str, Any], named: set[str], choices: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each key of an unresolved config that nothing would read, with the reason. `named` are those of the user."""
    references = _REFERENCE.findall(str(config))

    def is_referred_to(key: str) -> bool:
        return any(f".{path}." in f".{key}." if dots else f"{key}.".startswith(f"{path}.") for dots, path in references)

    for top, content in config.items():
        if top not in schema.TOP_LEVEL and top not in schema.GROUP_KEYS:
            for key in (key for key, _ in leaves({top: content}) if not is_referred_to(key)):
                yield key, _why_unknown(key, str(top), isinstance(content, dict), top in choices)
    recipe, data = config["recipe"], config["data"]
    if not isinstance(recipe, dict) or not isinstance(data, dict):
        return
    if recipe.get("name", "custom") == "custom":
        for key in sorted(recipe.keys() - set(schema.RECIPE_FIELDS), key=str):
            if not is_referred_to(f"recipe.{key}"):
                yield f"recipe.{key}", unknown_key(f"recipe.{key}", config)
        reads_data = any(path.partition(".")[0] == "data" for _, path in references)
        for key in sorted(key for key in named if key.partition(".")[0] == "data"):
            if not (reads_data if key == "data" else is_referred_to(key)):
                yield key, f"{key} cannot go with recipe=custom, whose function makes the data. Use +recipe.args.NAME=."
    elif schema.is_built_in(recipe):
        yield from _refused_by_built_in(config, choices)
        for key in sorted(key for key in named if key.startswith("recipe.args.")):
            twin = "data" if key.split(".")[2] == "data" else key.replace(".args.", ".", 1)
            if twin in named or twin == "data":
                yield key, f"{key} and {twin} set the same argument. Give only {twin}."


def _why_unknown(key: str, top: str, has_keys: bool, is_group: bool) -> str:
    group, _, inner = top.partition(".")
    if group in schema.GROUP_KEYS:
        return f"{top} is not read as a nested key. Write `{inner}:` indented below `{group}:`."
    if has_keys and is_group:
        return f"Unknown key {key}. To set top-level keys, a file of the group {top} starts with `# @package _global_`."
    return unknown_key(key)


def _refused_by_built_in(config: Mapping[str, Any], choices: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    recipe, data, recipes = config["recipe"], config["data"], schema.built_in("recipe")
    name, trained = str(recipe["name"]), recipe["target"].removeprefix(schema.RECIPES).partition(":")[0]
    # A file in the user's own recipe group may name its variant of our recipe as it likes.
    if name != trained and (name in recipes or choices.get("recipe") in recipes):
        way_out = f"recipe={name}" if name in recipes else f"one with recipe=NAME: {', '.join(recipes)}"
        yield "recipe.name", f"recipe.name={name} would only label the recipe {trained}. Choose {way_out}."
    for key in recipe.keys() - schema.GROUP_KEYS["recipe"].keys():
        yield f"recipe.{key}", unknown_key(f"recipe.{key}", config)
    file = schema.built_in("data").get(str(data.get("name")))
    for key in data.keys() - (read_yaml(file).content if file else schema.GROUP_KEYS["data"]).keys():
        yield f"data.{key}", unknown_key(f"data.{key}", config)


def without_effect(command: str, composer: "Composer", points: "list[Point]") -> Iterator[str]:
    """A sentence for each key that this command does not read. Such a key may be meant for another command."""
    options, defaults = points[0].trial.options, Options()
    for key, commands in _READ_BY.items():
        if command not in commands and getattr(options, key) != getattr(defaults, key):
            yield f"{key} has no effect on {command}. It is for {', '.join(commands)}."
    if composer.optimized and not composer.has_sweeper:
        yield f"{schema.OPTIMIZED} has no effect without a sweeper plugin, such as hydra/sweeper=optuna."
    if all(point.trial.recipe.args.get("model") for point in points) and schema.is_built_in(
        vars(points[0].trial.recipe)
    ):
        for key in (key for key in _OWN_NETWORK if f"recipe.{key}" in composer.named):
            yield f"recipe.{key} has no effect on the network that recipe.model names."
    hydra_launches = command == "run" and (composer.has_sweeper or composer.has_launcher)
    for key in sorted(key for key in composer.named if re.match(r"hydra[./]", key) and not _HYDRAS_IN_USE.match(key)):
        is_read = composer.reads_hydra and key.startswith(("hydra.run.", "hydra.sweep."))
        if not is_read and (not hydra_launches or key.startswith(("hydra.run.", "hydra.job.chdir"))):
            yield f"{key} has no effect here: trainperf starts the trials itself, with their files in trainperf-runs/."
