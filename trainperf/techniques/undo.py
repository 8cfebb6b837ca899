"""Changes that can be taken back."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

Undo = Callable[[], object]


def override(target: Any, name: str, value: Any) -> Undo:
    """Set an attribute on one instance, hiding the method or default of its class."""
    attributes = vars(target)
    if name not in attributes:
        attributes[name] = value
        return lambda: attributes.pop(name, None)
    before, attributes[name] = attributes[name], value
    return lambda: attributes.__setitem__(name, before)


def together(undos: list[Undo]) -> Undo:
    stack = ExitStack()
    for undo in undos:
        stack.callback(undo)
    return stack.close
