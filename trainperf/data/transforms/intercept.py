"""Find where a dataset keeps its transforms, and intercept the calls to them for the length of one read.

Between reads the user's own objects are back in place, so hooks can inspect, change and replace them as usual.
"""

import contextlib
import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import Dataset

from trainperf._utils.crawl import Reference, Slot, crawl, item_count, references
from trainperf._utils.source import is_library
from trainperf.data import fallback
from trainperf.data.proxy import Proxy
from trainperf.data.transforms.parse import steps_of, torchvision_name

# A longer collection is taken to hold samples, unless its first item is a dataset.
LONG_COLLECTION = 100
_MAX_DEPTH, _MAX_REFERENCES = 12, 200_000


def is_torchvision_pipeline(value: Any) -> bool:
    """Whether it is a torchvision transform, or a Compose or Sequential that has one."""
    return callable(value) and any(map(torchvision_name, steps_of(value)))


def is_dataset(value: Any) -> bool:
    kind = type(value)
    is_candidate = not is_library(kind.__module__) or kind.__module__.startswith("datasets.arrow_dataset")
    return issubclass(kind, Dataset) or (is_candidate and hasattr(kind, "__getitem__") and hasattr(kind, "__len__"))


class TransformSlots:
    """Where a dataset keeps torchvision pipelines, the user's callable objects, and functions that it was given."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        """Slots point into this process's dataset. A spawned worker finds those of its own copy."""
        return vars(self) | {"_slots": None, "memoized": set()}

    @property
    def slots(self) -> list[Slot]:
        """In the same order in every process."""
        return self.refresh() if self._slots is None else self._slots

    def refresh(self) -> list[Slot]:
        found: dict[tuple[int, Any], Slot] = {}
        # A memo such as `lru_cache` would keep a stand-in, or a sample that was read only for a check.
        self.has_memo = False
        self.memoized: set[types.CodeType | None] = set()
        for owner, (_, value, slot) in itertools.islice(crawl([self.dataset], _follow, _MAX_DEPTH), _MAX_REFERENCES):
            if hasattr(type(value), "cache_info"):
                self.has_memo |= is_dataset(owner)
                self.memoized.add(getattr(getattr(value, "__wrapped__", None), "__code__", None))
            if issubclass(type(value), type) and hasattr(getattr(value, "__getitem__", None), "cache_info"):
                self.has_memo = True
            if slot and _may_be_transform(value, owner):
                found.setdefault((id(slot.holder), slot.key), slot)
        self._slots: list[Slot] | None = list(found.values())
        return self._slots


def _may_be_transform(value: Any, owner: Any) -> bool:
    if not callable(value) or isinstance(value, type | staticmethod | classmethod) or is_dataset(value):
        return False
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return is_dataset(owner)
    return is_torchvision_pipeline(value) or is_dataset(owner) or not is_library(type(value).__module__)


def _follow(value: Any) -> Iterable[Reference]:
    kind = type(value)
    if item_count(value) > LONG_COLLECTION:
        return references(value) if kind in (list, tuple) and issubclass(type(value[0]), Dataset) else ()
    if issubclass(kind, (dict, list, tuple, type, types.FunctionType, types.MethodType, functools.partial)):
        return references(value, hidden=False)
    if is_torchvision_pipeline(value):  # its other steps may hold pipelines of their own
        return [Reference(i, step) for i, step in enumerate(steps_of(value)) if not torchvision_name(step)]
    if is_dataset(value) or not is_library(kind.__module__) or kind.__name__ == "StandardTransform":
        return references(value, hidden=False)
    return ()


@contextlib.contextmanager
def intercept_calls(replacements: Iterable[tuple[Slot, Callable[..., Any]]]) -> Iterator[None]:
    """Within the block, this thread's calls to the transform in each slot go to the function that is paired with it."""
    proxies = [(slot, _TransformProxy(slot.get(), function)) for slot, function in replacements]
    for slot, proxy in proxies:
        slot.set(proxy)
    try:
        yield
    finally:
        for slot, _ in proxies:
            if type(slot.get()) is _TransformProxy:  # unless the read has assigned something else
                slot.set(original_transform(slot))


def original_transform(slot: Slot) -> Any:
    """The user's transform in the slot, also while its calls are intercepted."""
    value = slot.get()
    return value._target if type(value) is _TransformProxy else value


class _TransformProxy(Proxy):
    __slots__ = ("_thread",)

    def __init__(self, transform: Any, function: Callable[..., Any]) -> None:
        super().__init__(transform, function)
        object.__setattr__(self, "_thread", threading.get_ident())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._function if threading.get_ident() == self._thread else self._target)(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._target)

    def __repr__(self) -> str:
        return repr(self._target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is one of the user's own transform."""
        return operator.getitem, ((self._target,), 0)


class PlaceholderUsed(Exception):
    """The dataset's code did something with a placeholder other than pass it on."""


class Placeholder:
    """A stand-in for a value that will be computed later. `CallSites` says which code may be given one.

    Should one be used all the same, the batch is read again the original way, even if the dataset catches the error.
    """

    __slots__ = ()

    def refuse(self, *_: Any, **__: Any) -> Any:
        fallback.read_original()
        raise PlaceholderUsed

    __getattr__ = refuse
    __class__ = property(refuse)


_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OTHERS = "bool len iter contains getitem setitem call neg abs invert int float index eq ne lt le gt ge reduce_ex"
_OTHERS += " hash repr str format"
for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHERS.split()):
    setattr(Placeholder, f"__{_name}__", Placeholder.refuse)
