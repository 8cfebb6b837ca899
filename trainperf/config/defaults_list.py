"""Translate the ways in which a user's file may choose a recipe, data or a preset into a defaults list for Hydra.

Hydra alone would take `recipe: vit` for a plain value. It would also refuse `- recipe: vit` in a defaults list,
because our own list has already chosen from that group.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from trainperf._utils.yaml_file import read_yaml
from trainperf.config import schema
from trainperf.errors import error_at

BASE, SELF, GLOBAL = "config", "_self_", "_global_"
OURS = "trainperf_defaults"


def over_our_defaults(
    defaults: list[Any],
    content: dict[str, Any],
    places: Mapping[str, str],
    file_group: str,
    is_primary: bool,
    generated: dict[str, Any],
) -> tuple[list[Any], dict[str, str]]:
    """The list for Hydra, and the place where each group is chosen. Choices in `content` are taken out of it.

    `generated` gains the configs that the list names and that are not files.
    """

    def choose(group: str, option: Any) -> str:
        """A config that holds one `override`. Unlike that keyword it may stand anywhere, and later entries beat it."""
        name = f"choice-{len(generated) + 1}-of-{group.replace('/', '-')}"
        generated[name] = {"defaults": [SELF, {f"override /{group}": option}]}
        return f"/{name}"

    ours = read_yaml(schema.CONF / f"{OURS}.yaml").content["defaults"] if is_primary else []
    entries, overrides, chosen_at = [], [], {}
    for entry in defaults:
        if entry == SELF:
            for group, option in _pop_choices(content, places):
                entries.append(choose(group, option))
                chosen_at[group] = places.get(group, "")
        elif isinstance(entry, dict) and len(entry) == 1:
            ((key, option),) = entry.items()
            *keywords, path = str(key).split(" ")
            group = path.lstrip("/") if path.startswith("/") or not file_group else ""
            if group in (*schema.GROUPS, *schema.OPTIMIZATION_GROUPS) or group.startswith("hydra/"):
                chosen_at[group] = places.get("defaults", "")
            if "override" in keywords:
                overrides.append(entry)
                continue
            if is_primary and group == "preset":  # it replaces ours, since its place decides which keys it beats
                ours = [default for default in ours if "preset" not in default]
            elif group in chosen_at:
                entry = choose(group, option)
        entries.append(entry)
    return [*ours, *entries, *overrides], chosen_at


def _pop_choices(content: dict[str, Any], places: Mapping[str, str]) -> Iterator[tuple[str, str | None]]:
    """The groups and options of `recipe: vit` and `recipe: {name: vit}`. None where the keys stand alone."""
    for group in schema.OPTIMIZATION_GROUPS:
        if str(content.get(group)) in schema.built_in(group) and "${" + group not in str(content):
            yield group, content.pop(group)
    for group in (*schema.GROUPS, "hydra"):
        value = content.get(group)
        if value in (None, {}):
            content.pop(group, None)  # it would wipe out the defaults
        elif isinstance(value, str) and group != "hydra" and "${" not in value:
            if content.pop(group):
                yield group, value
        elif not isinstance(value, dict):
            raise error_at(places, group, f"{group} takes the name of an option, or keys below it.")
        elif group in schema.GROUP_KEYS and _stands_alone(group, value):
            yield group, None
        elif group in schema.GROUP_KEYS and str(value.get("name")) in schema.built_in(group):
            has_own_function = value.get("target") and not schema.is_built_in(value) and value["name"] != "custom"
            if not has_own_function:
                yield group, value.pop("name")


def _stands_alone(group: str, keys: dict[str, Any]) -> bool:
    """A whole recipe or data of the user's, which must not get the keys of our default."""
    is_named = str(keys.get("name", "custom")) not in schema.built_in("recipe")
    is_function = group == "recipe" and is_named and "target" in keys and not schema.is_built_in(keys)
    return is_function or schema.has_own_target(keys)
