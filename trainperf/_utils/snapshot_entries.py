"""The entries of a snapshot. Each saves one kind of state, and can restore it or say how it has changed."""

import copy
import operator
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainperf._utils import rng
from trainperf._utils.optional import np
from trainperf._utils.patch import refill
from trainperf._utils.torch_internals import hook_tables_of, local, set_version, version_of

Changes = Iterator[tuple[str, Any]]
CONTAINERS = (list, dict, set, deque)
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
# The value of an attribute that does not exist.
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "MISSING"})()

LARGE_ELEMENTS = 2**16
# The last copy of each large tensor. Most are constants, such as masks, so all snapshots share one copy.
_large_copies = WeakIdKeyDictionary()


class Entry(Protocol):
    def restore(self) -> None: ...

    def current(self) -> "Entry":
        """A new entry for the same state, as it is now."""

    def changes(self) -> Changes:
        """The name and present value of whatever differs from what was saved."""


class Attributes:
    """Which object each name of a table, such as a `__dict__`, is bound to."""

    def __init__(self, prefix: str, table: MutableMapping[str, Any], wanted: Callable[[str], bool]) -> None:
        self.prefix, self.table, self.wanted = prefix, table, wanted
        self.saved = dict(table.items())

    def current(self) -> "Attributes":
        return Attributes(self.prefix, self.table, self.wanted)

    def _rebound(self) -> Changes:
        if not self.saved and not len(self.table):
            return
        now = dict(self.table.items())
        if now.keys() == self.saved.keys() and all(map(operator.is_, now.values(), map(self.saved.get, now))):
            return
        for key in self.saved | now:
            if now.get(key, MISSING) is not self.saved.get(key, MISSING) and self.wanted(key):
                yield key, now.get(key, MISSING)

    def restore(self) -> None:
        was_deleted = False
        for key, value in self._rebound():
            was_deleted |= value is MISSING
            if key in self.saved:
                self.table[key] = self.saved[key]
            else:
                del self.table[key]
        if was_deleted:  # the order of submodules is the order in which a Sequential calls them
            for key in filter(self.table.__contains__, self.saved):
                self.table[key] = self.table.pop(key)

    def changes(self) -> Changes:
        for key, value in self._rebound():
            if not same(value, self.saved.get(key, MISSING)):
                yield self.prefix + key, value


class ContainerItems:
    """Which objects a list, dict, set or deque holds."""

    def __init__(self, name: str, container: Any) -> None:
        self.name, self.container, self.saved = name, container, _flat(container)

    def current(self) -> "ContainerItems":
        return ContainerItems(self.name, self.container)

    def restore(self) -> None:
        now = _flat(self.container)
        if len(now) == len(self.saved) and all(map(operator.is_, now, self.saved)):
            return
        self.container.clear()
        if isinstance(self.container, dict):
            count = len(self.saved) // 2
            for key, value in zip(self.saved[:count], self.saved[count:], strict=True):
                self.container[key] = value
        elif isinstance(self.container, set):
            self.container.update(self.saved)
        else:
            self.container.extend(self.saved)

    def changes(self) -> Changes:
        is_set = isinstance(self.container, set)
        if self.container != set(self.saved) if is_set else not same(_flat(self.container), self.saved):
            yield self.name, self.container


class Property:
    """An attribute that is in no `__dict__`, such as `__class__` or `requires_grad`."""

    def __init__(self, name: str, owner: Any, attribute: str) -> None:
        self.name, self.owner, self.attribute, self.saved = name, owner, attribute, getattr(owner, attribute)

    def current(self) -> "Property":
        return Property(self.name, self.owner, self.attribute)

    def restore(self) -> None:
        if getattr(self.owner, self.attribute) is not self.saved:
            setattr(self.owner, self.attribute, self.saved)

    def changes(self) -> Changes:
        if (now := getattr(self.owner, self.attribute)) is not self.saved:
            yield self.name, now


class Hooks:
    """The hooks of a module or a parameter."""

    def __init__(self, name: str, owner: nn.Module | torch.Tensor) -> None:
        self.name, self.owner = name, owner
        self.saved = self._copies()

    def _copies(self) -> dict[int, Any]:
        return {position: table.copy() for position, table in enumerate(hook_tables_of(self.owner)) if table}

    def current(self) -> "Hooks":
        return Hooks(self.name, self.owner)

    def restore(self) -> None:
        for position, table in enumerate(hook_tables_of(self.owner)) if self._copies() != self.saved else ():
            refill(table, self.saved.get(position, ()))

    def changes(self) -> Changes:
        if (tables := self._copies()) != self.saved:
            yield self.name, sum(map(len, tables.values()))  # a count, since each call of a step makes other closures


class TensorValues:
    """The values are compared, because autograd's version count misses writes through `.data`."""

    def __init__(self, name: str, tensor: torch.Tensor, on_host: bool = False) -> None:
        self.name, self.tensor = name, local(tensor)
        self.memory, self.version = self.tensor.data, version_of(self.tensor)
        self.had_history = self.tensor.requires_grad
        if on_host or self.memory.numel() <= LARGE_ELEMENTS or isinstance(tensor, nn.Parameter):
            self.saved = self.memory.to("cpu" if on_host else self.memory.device, copy=True)
            return
        if not same(_large_copies.get(self.tensor), self.memory):
            _large_copies[self.tensor] = self.memory.clone()
        self.saved = _large_copies[self.tensor]

    def current(self) -> "TensorValues":
        return TensorValues(self.name, self.tensor)

    def restore(self) -> None:
        tensor = self.tensor
        if tensor.grad_fn is not None and not self.had_history:  # as after `self.total += loss`
            tensor.detach_()
        with torch.inference_mode(tensor.is_inference()):
            if _placement(tensor) != _placement(self.memory):
                tensor.data = self.memory
            # A comparison would make an accelerator wait. On a CPU it spares memory that is mapped read-only.
            if not tensor.is_cpu or not same(self.memory, self.saved):
                _without_repeats(self.memory, self.memory).copy_(_without_repeats(self.saved, self.memory))
        set_version(tensor, self.version)

    def changes(self) -> Changes:
        if not same(self.tensor.data, self.saved.to(self.tensor.device)):
            yield self.name, self.tensor


class ArrayValues:
    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name, self.array = name, array
        if not same(_large_copies.get(array), array):
            _large_copies[array] = array.copy()
        self.saved = _large_copies[array]

    def current(self) -> "ArrayValues":
        return ArrayValues(self.name, self.array)

    def restore(self) -> None:
        np.copyto(self.array, self.saved)

    def changes(self) -> Changes:
        if not same(self.array, self.saved):
            yield self.name, self.array


class GeneratorState:
    def __init__(self, name: str, generator: Any) -> None:
        self.name, self.generator, self.saved = name, generator, rng.get_state(generator)

    def current(self) -> "GeneratorState":
        return GeneratorState(self.name, self.generator)

    def restore(self) -> None:
        rng.set_state(self.generator, self.saved)

    def changes(self) -> Changes:
        if not rng.same_state(rng.get_state(self.generator), self.saved):
            yield self.name, self.generator


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """False for lazy, sparse, nested, meta and quantised tensors, and for weights whose memory FSDP has freed."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
        return False
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


def same(a: Any, b: Any) -> bool:
    """Equal in value, with NaN equal to itself. Objects that have no plain value must be identical."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if not (has_plain_memory(a) and has_plain_memory(b)):
            return False
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
    if isinstance(a, list | tuple | dict | deque):
        return len(a) == len(b) and all(map(same, _flat(a), _flat(b)))
    return isinstance(a, (*SCALARS, set, torch.device)) and bool(a == b or (a != a and b != b))


def copy_of(value: Any, depth: int = 6) -> Any:
    """A copy that later changes do not reach. That of a generator is its state."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if rng.is_generator(value):
        return rng.get_state(value)
    if depth and isinstance(value, dict):
        return {key: copy_of(member, depth - 1) for key, member in value.items()}
    if depth and isinstance(value, list | tuple | deque):
        members = [copy_of(member, depth - 1) for member in value]
        return tuple(members) if isinstance(value, tuple) else members
    return copy.copy(value) if isinstance(value, set | np.ndarray) else value


def _flat(container: Any) -> list[Any]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _without_repeats(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """One slice of each dimension that `expand` made in `like`, since torch refuses to write to such a tensor."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in like.stride())]
