"""Limits on the size of a config. With aliases or interpolations, a few lines could otherwise fill the memory."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from trainperf.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000
MAX_DEPTH = 20
MAX_DIGITS = 100
MAX_CONFIGS = 200
MAX_INTERPOLATIONS = 5_000
MAX_INTERPOLATED_CHARACTERS = 100_000

TOO_DEEP = f"over the limit of {MAX_DEPTH} levels of nesting."
TOO_MANY_VALUES = f"over the limit of {MAX_VALUES:,} values in a config."
TOO_MUCH_INTERPOLATED = f"over the limit of {MAX_INTERPOLATED_CHARACTERS:,} characters in interpolations."
_LONG_NUMBER = re.compile(rf"[-+]?\d[\da-fA-Fx:._]{{{MAX_DIGITS},}}")


def check_yaml(text: str, name: object) -> None:
    """Counts the parser's events, so that an alias is refused before it is expanded."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and characters that each stands for
    unclosed: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        size = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, characters))
            size, anchors[event.anchor] = (1, 0), (MAX_VALUES, 0)  # an alias to a node that holds it never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unclosed.pop()
            anchors[anchor] = values - values_before, characters - characters_before
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, size)
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = 1, len(event.value)
        values, characters = values + size[0], characters + size[1]
        try:
            _require(len(unclosed) <= MAX_DEPTH, TOO_DEEP)
            _require(values <= MAX_VALUES, TOO_MANY_VALUES)
            _require(characters <= MAX_BYTES, f"over the limit of {MAX_BYTES:,} characters in a config.")
            if isinstance(event, yaml.ScalarEvent):
                _check_scalar(event)
        except ConfigError as error:
            raise ConfigError(f"{name}, line {event.start_mark.line + 1 if event.start_mark else 1}: {error}") from None


def _check_scalar(event: yaml.ScalarEvent) -> None:
    check_values([event.value])
    is_number = _LONG_NUMBER.fullmatch(event.value) if event.tag or not event.style else False
    _require(not is_number, f"over the limit of {MAX_DIGITS} digits in a number. For text, put it in quotes.")


def check_values(values: Iterable[Any]) -> None:
    """The limits on values that are already parsed, counted over all of them."""
    count = characters = 0

    def check(value: Any, depth: int) -> None:
        nonlocal count, characters
        count += 1
        _require(count <= MAX_VALUES, TOO_MANY_VALUES)
        if isinstance(value, Mapping | list | tuple):
            _require(depth < MAX_DEPTH, TOO_DEEP)
            for item in value.values() if isinstance(value, Mapping) else value:
                check(item, depth + 1)
        elif isinstance(value, str) and "${" in value:
            characters += len(value)
            _require(characters <= MAX_INTERPOLATED_CHARACTERS, TOO_MUCH_INTERPOLATED)
            check_brackets(value)

    for value in values:
        check(value, 0)


def check_brackets(text: str) -> None:
    """The parsers of interpolations and overrides recurse at each bracket."""
    depth = 0
    for bracket in re.findall(r"[][{}()]", text):
        depth = depth + 1 if bracket in "[{(" else max(0, depth - 1)
        _require(depth <= MAX_DEPTH, TOO_DEEP)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ConfigError(message)
