"""Find where a data set keeps its transforms, and put stand-ins there for the length of one read.

Between reads the user's own objects are in place, so hooks can inspect, change and swap them as ever.
"""

import contextlib
import functools
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from trainperf._utils.source import globals_used, is_library
from trainperf.data.transforms.recognise import steps_of, torchvision_name

# A longer collection is taken to hold samples, unless it begins with a data set.
LONG = 100
_DEPTH, _MOST_VALUES = 12, 100_000


@dataclass(eq=False)
class Slot:
    """A place that holds a value: an entry of a dict or a list, or else an attribute of a class or a closure's cell."""

    holder: Any
    key: Any

    def get(self) -> Any:
        try:
            return self.holder[self.key] if isinstance(self.holder, dict | list) else getattr(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):  # it was removed since, or the cell is empty
            return None

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def is_pipeline(value: Any) -> bool:
    """Whether it is one of torchvision's transforms, or a sequence with one in it."""
    return callable(value) and any(map(torchvision_name, steps_of(value)))


def is_dataset(value: Any) -> bool:
    kind = type(value)
    is_users = not is_library(kind.__module__) or kind.__module__.startswith("datasets.arrow_dataset")
    return issubclass(kind, Dataset) or (is_users and hasattr(kind, "__getitem__") and hasattr(kind, "__len__"))


def transform_slots(dataset: Any) -> list[Slot]:
    """The places of torchvision pipelines, of callable objects, and of the functions that a data set was given.

    Their order is the same in every process.
    """
    slots: dict[tuple[int, Any], Slot] = {}
    seen = {id(dataset): dataset}
    waiting = deque([(dataset, 0)])
    while waiting and len(seen) < _MOST_VALUES:
        owner, depth = waiting.popleft()
        places, others = _contents(owner)
        for slot in places:
            if _may_transform(slot.get(), owner):
                slots.setdefault((id(slot.holder), slot.key), slot)
        for value in [slot.get() for slot in places] + others if depth < _DEPTH else ():
            if id(value) not in seen:
                seen[id(value)] = value
                waiting.append((value, depth + 1))
    return list(slots.values())


def _may_transform(value: Any, owner: Any) -> bool:
    if not callable(value) or isinstance(value, type | staticmethod | classmethod) or is_dataset(value):
        return False
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return is_dataset(owner)
    return is_pipeline(value) or is_dataset(owner) or not is_library(type(value).__module__)


def _contents(value: Any) -> tuple[list[Slot], list[Any]]:
    """The places in a value, and what else it leads to."""
    kind = type(value)
    if issubclass(kind, dict):
        return [Slot(value, key) for key in value] if kind is dict and len(value) <= LONG else [], []
    if issubclass(kind, list | tuple):
        if len(value) > LONG and not issubclass(type(value[0]), Dataset):
            return [], []
        return ([Slot(value, i) for i in range(len(value))], []) if kind is list else ([], list(value))
    if kind is types.FunctionType:
        cells = [Slot(cell, "cell_contents") for cell in value.__closure__ or ()]
        return cells + [Slot(table, name) for table, name in globals_used(value)], []
    if kind is types.MethodType:
        return [], [value.__func__, value.__self__]
    if kind is functools.partial:
        return [], [value.func, value.args, value.keywords]
    if issubclass(kind, type):
        bases = [base for base in value.__mro__ if not is_library(base.__module__)]
        names = [(base, name) for base in bases for name, member in vars(base).items() if _is_plain_member(member)]
        return [Slot(base, name) for base, name in names], []
    if is_pipeline(value):
        return [], [step for step in steps_of(value) if not torchvision_name(step)]
    if issubclass(kind, types.ModuleType) or not hasattr(value, "__dict__"):
        return [], []
    if is_dataset(value) or not is_library(kind.__module__) or kind.__name__ == "StandardTransform":
        return [Slot(vars(value), name) for name in vars(value)], [kind]
    return [], []


def _is_plain_member(member: Any) -> bool:
    """Reading any other descriptor would run code."""
    return type(member) is types.FunctionType or not hasattr(type(member), "__get__")


class StandIn:
    """Calls from this thread go to `call`. In all else it is the transform itself."""

    __slots__ = ("_call", "_thread", "_transform")

    def __init__(self, transform: Any, call: Callable[..., Any]) -> None:
        for name, value in (("_transform", transform), ("_call", call), ("_thread", threading.get_ident())):
            object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._call if threading.get_ident() == self._thread else self._transform)(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._transform)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._transform, name, value)

    def __bool__(self) -> bool:
        return bool(self._transform)

    def __len__(self) -> int:
        return len(self._transform)

    def __getitem__(self, key: Any) -> Any:
        return self._transform[key]


def own_transform(value: Any) -> Any:
    return value._transform if type(value) is StandIn else value


@contextlib.contextmanager
def standing_in(calls: Iterable[tuple[Slot, Callable[..., Any]]]) -> Iterator[None]:
    placed = [(slot, StandIn(slot.get(), call)) for slot, call in calls]
    for slot, stand_in in placed:
        slot.set(stand_in)
    try:
        yield
    finally:
        for slot, _ in placed:
            if type(slot.get()) is StandIn:  # unless the read has put something else there
                slot.set(own_transform(slot.get()))


class Touched(Exception):
    """The data set's own code used a placeholder."""


class Placeholder:
    """Stands for what a transform will return. Any use of it is noted in `touches`, in case the error is caught."""

    __slots__ = ("touches",)
    touches: list[bool]

    def touch(self, *_: Any, **__: Any) -> Any:
        self.touches.append(True)
        raise Touched

    __getattr__ = touch
    __class__ = property(touch)


_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OTHERS = "bool len iter contains getitem setitem call neg abs invert int float index eq ne lt le gt ge reduce_ex"
for _name in (*_OPERATORS, *(f"r{operator}" for operator in _OPERATORS), *_OTHERS.split()):
    setattr(Placeholder, f"__{_name}__", Placeholder.touch)
