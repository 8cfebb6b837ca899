"""Save the state of a model or of its optimizers, and restore it into the same objects."""

import argparse
import collections
import enum
import functools
import math
import sys
import types
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import nn

from trainperf._utils import snapshot_entries as entries
from trainperf._utils import torch_internals
from trainperf._utils.crawl import slot_descriptors
from trainperf._utils.optional import np
from trainperf._utils.rng import is_generator

# Objects of these packages, such as optimizers, datasets and loggers, are not part of a model's state.
_INFRASTRUCTURE = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "trainperf", "numpy", "pandas", "omegaconf"}
    | {"wandb", "mlflow", "tensorboard", "tensorboardX", "tqdm", "rich", "matplotlib", "datasets"}
)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
# A longer container is a log or a vocabulary: its members are saved, but not their contents.
_MAX_MEMBERS = 256
MAX_DEPTH = 6


class Snapshot:
    """All that a forward pass can change in a module tree, apart from the values of trainable weights.

    That is: attributes and the objects in them, buffers, random generators, submodules, which parameters are
    registered and whether they are trainable, hooks, and the training mode.

    `frozen_weights` adds the values of the parameters that need no gradient. `only` limits the snapshot to the given
    dotted names, as `changes` spells them, and to what lies under them.
    """

    _max_members: float = _MAX_MEMBERS
    _max_depth = MAX_DEPTH

    def __init__(self, module: nn.Module, *, frozen_weights: bool = False, only: Iterable[str] | None = None) -> None:
        self._frozen_weights = frozen_weights
        only = None if only is None else frozenset(only)
        # No entry may refer to the snapshot: in a cycle, its copies would stay until the next full garbage collection.
        self._wants = functools.partial(_is_among, only)
        self._ancestors = {parent for name in only or () for parent in _parents(name)}
        self.entries: list[entries.Entry] = []
        self._seen: set[int] = set()
        self._add_tree("", module, self._max_depth)

    def restore(self) -> None:
        """Put everything back, into the same objects. It can be called many times."""
        for entry in self.entries:
            entry.restore()

    def changes(self) -> dict[str, Any]:
        """A copy of each value that differs now, by dotted name. A deleted attribute gives `entries.MISSING`."""
        changed: dict[str, Any] = {}
        for entry in self.entries:
            for name, value in entry.changes():
                # A name that was bound anew comes first, and hides what became of its former value.
                if name not in changed:
                    changed[name] = entries.copy_of(value)
        return changed

    def _add_tree(self, prefix: str, root: nn.Module, depth: int) -> None:
        modules = [(name, module) for name, module in root.named_modules(prefix=prefix) if id(module) not in self._seen]
        self._seen.update(id(module) for _, module in modules)
        for name, module in modules:
            # A lazy layer's first call sets its sizes for good.
            if not _is_lazy(module) and (not name or name in self._ancestors or self._wants(name)):
                self._add_module(f"{name}." if name else "", module, depth)

    def _add_module(self, prefix: str, module: nn.Module, depth: int) -> None:
        parameters, buffers, children = torch_internals.tables_of(module)
        # FSDP swaps parameters as it gathers them, and its own bookkeeping must stay in step with that.
        is_sharded, wants = torch_internals.is_managed_by_fsdp(module), self._wants

        def wanted(key: str) -> bool:
            is_torchs = torch_internals.is_bookkeeping(key) or (is_sharded and key in parameters)
            return not is_torchs and wants(prefix + key)

        tables = [children, vars(module)] if is_sharded else [children, parameters, vars(module)]
        self.entries += [entries.Attributes(prefix, table, wanted) for table in tables]
        self._add_table(prefix, buffers, depth)
        self._add_attributes(prefix, module, depth)
        self._add_flags(prefix, module, "__class__")  # a parametrization changes the class
        for key, weight in parameters.items():
            if weight is not None and not is_sharded:
                self._add_flags(f"{prefix}{key}.", weight, "requires_grad")
            if self._frozen_weights:
                self._add(prefix + key, weight, depth)

    def _add_flags(self, prefix: str, owner: nn.Module | torch.Tensor, attribute: str) -> None:
        if self._wants(prefix + attribute):
            self.entries.append(entries.Property(prefix + attribute, owner, attribute))
        if self._wants(name := f"{prefix}_hooks"):
            self.entries.append(entries.Hooks(name, owner))

    def _add_attributes(self, prefix: str, module: nn.Module, depth: int) -> None:
        for key, value in list(vars(module).items()):
            if key not in torch_internals.MODULE_ATTRIBUTES and not torch_internals.is_bookkeeping(key):
                self._add(prefix + key, value, depth)

    def _add_table(self, prefix: str, table: MutableMapping[str, Any], depth: int) -> None:
        wants = self._wants
        self.entries.append(entries.Attributes(prefix, table, lambda key: wants(prefix + key)))
        for key, value in list(table.items()):
            self._add(prefix + key, value, depth)

    def _add(self, name: str, value: Any, depth: int) -> None:
        kind: type = type(value)  # not isinstance, which a proxy would pass on to its target
        if issubclass(kind, entries.SCALARS) or id(value) in self._seen or not depth:
            return
        wanted = self._wants(name)
        if not wanted and name not in self._ancestors:
            return
        if issubclass(kind, nn.Module):
            self._add_tree(name, value, depth - 1)
            return
        self._seen.add(id(value))
        if wanted and (entry := self._entry_for(name, value)):
            self.entries.append(entry)
        if issubclass(kind, dict | list | tuple | collections.deque):
            if len(value) <= self._max_members:
                for key, member in list(value.items() if isinstance(value, dict) else enumerate(value)):
                    label = id(key) if isinstance(key, torch.Tensor) else key  # an optimizer's state has such keys
                    self._add(f"{name}.{label}", member, depth - 1)
        elif self._holds_state(kind):
            if hasattr(value, "__dict__"):
                self._add_table(f"{name}.", vars(value), depth - 1)
            if slot_descriptors(kind):  # type: ignore[arg-type]
                self._add_table(f"{name}.", _Slots(value), depth - 1)

    def _holds_state(self, kind: type) -> bool:
        return is_helper(kind)

    def _entry_for(self, name: str, value: Any) -> entries.Entry | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            trainable = value.requires_grad and value.is_leaf
            if trainable or (isinstance(value, nn.Parameter) and not self._frozen_weights):
                return None
            return entries.TensorValues(name, value) if entries.has_plain_memory(torch_internals.local(value)) else None
        if kind is np.ndarray and value.flags.writeable and value.dtype != object:
            return entries.ArrayValues(name, value)
        if is_generator(value):
            return entries.GeneratorState(name, value)
        return entries.ContainerItems(name, value) if issubclass(kind, entries.CONTAINERS) else None


class OptimizerSnapshot(Snapshot):
    """What an optimizer's step changes: its state, its groups and their weights. Tensors are copied to the host."""

    _max_members = math.inf

    def __init__(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        super().__init__(nn.Module())
        for number, optimizer in enumerate(optimizers):
            self._add(f"optimizers.{number}", optimizer, 2 * MAX_DEPTH)  # one optimizer may wrap another

    def _holds_state(self, kind: type) -> bool:
        return issubclass(kind, torch.optim.Optimizer) or super()._holds_state(kind)

    def _entry_for(self, name: str, value: Any) -> entries.Entry | None:
        if isinstance(value, torch.Tensor) and entries.has_plain_memory(torch_internals.local(value)):
            return entries.TensorValues(name, value, on_host=True)
        return super()._entry_for(name, value)


def _is_lazy(module: Any) -> bool:
    return issubclass(type(module), nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def _is_among(only: frozenset[str] | None, name: str) -> bool:
    return only is None or name in only or not only.isdisjoint(_parents(name))


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


@functools.lru_cache(maxsize=1024)
def is_helper(kind: type) -> bool:
    """Whether objects of the class are plain holders of state, such as a running mean or a key-value cache."""
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    if issubclass(kind, type | enum.Enum | types.ModuleType) or not _INFRASTRUCTURE.isdisjoint(packages):
        return False
    # Any base counts: a class that a metaclass makes, as PyTorch Geometric's batches are, says that it is from `abc`.
    return kind in _NAMESPACES or not sys.stdlib_module_names.issuperset(packages)


class _Slots(MutableMapping[str, Any]):
    """An object's `__slots__`, as `vars` gives its other attributes."""

    def __init__(self, holder: Any) -> None:
        kind: type = type(holder)
        self.holder, self.slots = holder, slot_descriptors(kind)

    def __getitem__(self, key: str) -> Any:
        return self.slots[key].__get__(self.holder)

    def __setitem__(self, key: str, value: Any) -> None:
        self.slots[key].__set__(self.holder, value)

    def __delitem__(self, key: str) -> None:
        self.slots[key].__delete__(self.holder)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.slots if hasattr(self.holder, key))

    def __len__(self) -> int:
        return sum(1 for _ in self)
