"""Dataclasses to and from JSON, by their type annotations. Standard library only, since workers import it."""

import dataclasses
import functools
import types
import typing
from typing import Any, Self

# The version of every JSON file that holds records. Adding a field does not change it.
SCHEMA = 1

_type_hints = functools.cache(typing.get_type_hints)


@dataclasses.dataclass(kw_only=True)
class Record:
    """Reading skips unknown keys and gives missing ones their defaults, so that files of other releases open."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return decode(cls, content)


def decode(annotation: Any, value: Any) -> Any:
    """Rebuild the dataclasses within a JSON value. They may be nested, optional or in lists."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if value is None:
        return None
    if origin is types.UnionType:
        return decode(next(filter(dataclasses.is_dataclass, arguments), Any), value)
    if origin is list:
        return [decode(arguments[0], item) for item in value]
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        hints = _type_hints(annotation)
        return annotation(**{name: decode(hints[name], item) for name, item in value.items() if name in hints})
    return value
