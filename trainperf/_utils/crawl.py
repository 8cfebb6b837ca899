"""Find what an object refers to: its items, attributes, class, and the closures and globals of its code.

No property, `__getattr__` or `__iter__` of the object is run. Types are tested with `issubclass(type(value), ...)`,
because `isinstance` asks a proxy for its `__class__`. For the data in a batch, see `tree`.
"""

import contextlib
import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainperf._utils.source import globals_used, is_library

_COLLECTIONS = (list, tuple, deque, set, frozenset)
_SIZED = (dict, *_COLLECTIONS)
# Built-in wrappers of a function, and the attributes in which they keep their parts.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
}


@dataclass(eq=False, slots=True)
class Slot:
    """An assignable place: an item of a dict or list, or else an attribute."""

    holder: Any
    key: Any

    def get(self) -> Any:
        try:
            return self.holder[self.key] if isinstance(self.holder, dict | list) else getattr(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):  # it has been deleted, or is an empty closure cell
            return None

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.key, value)
        else:
            object.__setattr__(self.holder, self.key, value)  # a dataclass may be frozen


class Reference(NamedTuple):
    name: Any  # an attribute's or variable's name, a key or a position
    value: Any
    slot: Slot | None = None  # None if it cannot be assigned


def crawl(
    roots: Iterable[Any],
    follow: Callable[[Any], Iterable[Reference]],
    max_depth: int | None = None,
    seen: dict[int, Any] | None = None,
) -> Iterator[tuple[Any, Reference]]:
    """Yield each reference that can be reached from the roots, breadth first, with the object that holds it.

    `follow` is called once for each object, and returns those of its `references` that matter to the caller.
    Objects in `seen`, which is keyed by id and is added to, are not entered.
    """
    seen = {} if seen is None else seen
    queue = deque((root, 0) for root in roots)
    while queue:
        owner, depth = queue.popleft()
        if id(owner) in seen:
            continue
        seen[id(owner)] = owner  # kept alive, so that its id is not reused
        for reference in follow(owner):
            yield owner, reference
            if max_depth is None or depth < max_depth:
                queue.append((reference.value, depth + 1))


def references(value: Any, hidden: bool = True) -> Iterator[Reference]:
    """What the value refers to directly, items first. Modules and the code of known libraries are not entered.

    `hidden` adds what objects written in C hold, such as the `__self__` of a built-in method or an iterator's source.
    """
    kind = type(value)
    if kind is types.FunctionType:
        yield from _function_references(value)
    elif issubclass(kind, type):
        yield from _class_references(value)
    elif kind in _WRAPPERS:
        yield from (Reference(name, getattr(value, name)) for name in _WRAPPERS[kind])
    elif kind is dict or kind in _COLLECTIONS:
        yield from _items(value)
    elif not issubclass(kind, types.ModuleType):
        yield from _object_references(value, hidden)


def attributes(value: Any) -> dict[str, Any]:
    """As `vars`, with the `__slots__` that are set. It is a new dict, and empty for an object without either."""
    found = dict(_instance_dict(value))
    for name, descriptor in slot_descriptors(type(value)).items():  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # it was never set
            found[name] = descriptor.__get__(value)
    return found


@functools.lru_cache(maxsize=1024)
def slot_descriptors(kind: type) -> dict[str, Any]:
    """The descriptors of the `__slots__` of a class and its bases, by name."""
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def item_count(value: Any) -> int:
    """The length of a built-in collection or of a subclass of one, and 0 for anything else."""
    if not issubclass(type(value), _SIZED):
        return 0
    base: Any = next(base for base in _SIZED if issubclass(type(value), base))
    return base.__len__(value)


def _instance_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _items(value: Any) -> Iterator[Reference]:
    kind = type(value)
    pairs: Iterable[tuple[Any, Any]] = ()
    if issubclass(kind, dict):
        pairs = dict.items(value)
    elif issubclass(kind, _COLLECTIONS):
        base: Any = next(base for base in _COLLECTIONS if issubclass(kind, base))
        pairs = enumerate(base.__iter__(value))
    is_assignable = kind is dict or kind is list  # a subclass may run code on assignment
    return (Reference(key, item, Slot(value, key) if is_assignable else None) for key, item in pairs)


def _object_references(value: Any, hidden: bool) -> Iterator[Reference]:
    kind, table = type(value), _instance_dict(value)
    listed = {id(kind), id(table)}
    for reference in _items(value):
        listed.add(id(reference.value))
        yield reference
    for name, attribute in attributes(value).items():
        listed.add(id(attribute))
        yield Reference(name, attribute, Slot(table if name in table else value, name))
    yield Reference("__class__", kind)
    others = (referent for referent in (gc.get_referents(value) if hidden else ()) if id(referent) not in listed)
    yield from (Reference(f"<{position}>", referent) for position, referent in enumerate(others))


def _function_references(function: Any) -> Iterator[Reference]:
    slots = [
        *zip(
            function.__code__.co_freevars, (Slot(c, "cell_contents") for c in function.__closure__ or ()), strict=True
        ),
        *((name, Slot(table, name)) for table, name in globals_used(function)),
        *((name, Slot(vars(function), name)) for name in vars(function)),
    ]
    yield from (Reference(name, slot.get(), slot) for name, slot in slots)
    yield Reference("__defaults__", function.__defaults__)
    yield Reference("__kwdefaults__", function.__kwdefaults__)


def _class_references(kind: type) -> Iterator[Reference]:
    """Overridden members count too, since `super()` reaches them. Such a name is qualified by its class."""
    names: set[str] = set()
    for base in kind.__mro__:
        for name, member in () if is_library(base.__module__) else list(vars(base).items()):
            is_function = type(member) is types.FunctionType
            if name.startswith("__") and not is_function:  # annotations and schemas, which are large
                continue
            is_plain = is_function or not hasattr(type(member), "__get__")  # reading a descriptor would run code
            label = f"{base.__name__}.{name}" if name in names else name
            yield Reference(label, member, Slot(base, name) if is_plain else None)
            names.add(name)
