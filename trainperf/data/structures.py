"""The values in a sample or a batch that is made of tuples, lists and dicts."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    # By `type`, since `isinstance` would ask a placeholder for its class.
    if issubclass(type(value), dict | UserDict):
        value = list(value.values())
    if not issubclass(type(value), list | tuple):
        yield value
        return
    for member in value:
        yield from leaves(member)


def mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to each value of this kind. A container that holds none is returned as it is."""
    own = type(value)
    if issubclass(own, kind):
        return function(value)
    if not issubclass(own, dict | UserDict | list | tuple):
        return value
    pairs = value.items() if issubclass(own, dict | UserDict) else enumerate(value)
    changes = {key: new for key, member in pairs if (new := mapped(member, kind, function)) is not member}
    if not changes:
        return value
    if issubclass(own, tuple):
        members = [changes.get(position, member) for position, member in enumerate(value)]
        return own(*members) if hasattr(own, "_fields") else own(members)
    rebuilt = copy.copy(value)
    for key, new in changes.items():
        rebuilt[key] = new
    return rebuilt
