"""Replace or wrap an attribute of an instance, a class or a module, and undo that. Standard library only.

Patches of the same attribute must be undone in reverse order, as an ExitStack does.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

Undo = Callable[[], object]
Decorator = Callable[[Callable[..., Any]], None]


def override(owner: Any, name: str, value: Any) -> Undo:
    """Set an attribute. On an instance this bypasses `__setattr__`, which modules and DataLoaders restrict."""
    if isinstance(owner, type):
        assign, remove = functools.partial(setattr, owner, name), functools.partial(delattr, owner, name)
    else:
        attributes = vars(owner)
        assign, remove = functools.partial(attributes.__setitem__, name), functools.partial(attributes.pop, name, None)
    undo = functools.partial(assign, vars(owner)[name]) if name in vars(owner) else remove
    assign(value)
    return undo


def override_until_replaced(owner: Any, name: str, value: Any) -> Undo:
    """Like `override`, but the way back leaves alone what the project has put there since."""
    undo = override(owner, name, value)
    return lambda: vars(owner).get(name) is value and undo()


def wrap(undo: ExitStack | None, owner: Any, name: str) -> Decorator:
    """Decorate `wrapper(original, ...)` to take the place of a function or method until `undo` closes.

    With None the patch is permanent. On a class, the instance comes after `original`.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        restore = override(owner, name, _wrapped(owner, name, wrapper))
        if undo is not None:
            undo.callback(restore)

    return install


def undo_all(undos: Iterable[Undo]) -> Undo:
    """One function that calls them all, the last one first. If a generator raises, what it has done is undone."""
    with ExitStack() as stack:
        for undo in undos:
            stack.callback(undo)
        return stack.pop_all().close


def undoing(undo: Undo) -> ExitStack:
    """For `with`: the change has been made, and is undone on leaving."""
    stack = ExitStack()
    stack.callback(undo)
    return stack


def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    original = getattr(owner, name)
    if not isinstance(owner, type | ModuleType):
        return functools.partial(wrapper, original)  # unlike a closure, it is pickled and copied with its owner
    declared = inspect.getattr_static(owner, name, None)
    if isinstance(declared, classmethod):
        original = declared.__func__

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(owner, ModuleType):  # pickle finds a function by these
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    if hasattr(original, "__self__"):  # `random.seed.__self__` is a common way to reach the global generator
        vars(replacement)["__self__"] = original.__self__
    return type(declared)(replacement) if isinstance(declared, classmethod | staticmethod) else replacement


def refill(container: Any, content: Any) -> None:
    """Give a dict, a set, a list or a deque other contents, in place."""
    container.clear()
    (container.extend if hasattr(container, "extend") else container.update)(content)
