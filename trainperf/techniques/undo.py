"""Changes that can be taken back."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

Undo = Callable[[], object]


def override(target: Any, name: str, value: Any) -> Undo:
    """Set an attribute on one instance, hiding the method or default of its class."""
    own = vars(target)
    if name not in own:
        own[name] = value
        return lambda: own.pop(name, None)
    before, own[name] = own[name], value
    return lambda: own.__setitem__(name, before)


def together(undos: list[Undo]) -> Undo:
    stack = ExitStack()
    for undo in undos:
        stack.callback(undo)
    return stack.close
