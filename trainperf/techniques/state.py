"""Record what a forward pass can change besides trainable weights, and put it back."""

import argparse
import collections
import enum
import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf.techniques import places

# What Lightning keeps on a LightningModule. A test compares this with the installed version.
LIGHTNING_ATTRIBUTES = frozenset(
    {
        *("_trainer", "_fabric", "_fabric_optimizers", "_device", "_dtype", "_device_mesh", "_compiler_ctx"),
        *("_current_fx_name", "_metric_attributes", "_param_requires_grad_state", "_automatic_optimization"),
        *("_example_input_array", "_strict_loading", "_log_hyperparams", "_hparams_initial", "_hparams_name"),
        *("prepare_data_per_node", "allow_zero_length_dataloader_with_multiple_devices"),
    }
)
_LEFT_ALONE = LIGHTNING_ATTRIBUTES | torch_internals.MODULE_ATTRIBUTES
# Objects of these packages, such as optimizers, data sets and loggers, are not part of a model's state.
_MACHINERY = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "trainperf", "numpy", "pandas", "omegaconf"}
    | {"wandb", "mlflow", "tensorboard", "tensorboardX", "tqdm", "rich", "matplotlib", "datasets"}
)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
# A longer container is a log or a vocabulary: what it holds is recorded, and not the inside of each member.
_MAX_MEMBERS = 256
MAX_DEPTH = 6


class Snapshot:
    """The attributes, containers, tensors and random generators of a module tree, as they are now.

    `frozen_weights` adds the parameters that need no gradient. `only` keeps to the given dotted names, as `changes`
    spells them, and to what lies under them.
    """

    def __init__(self, module: nn.Module, *, frozen_weights: bool = False, only: Iterable[str] | None = None) -> None:
        self._frozen_weights = frozen_weights
        self._only = None if only is None else frozenset(only)
        self._on_the_way = {parent for name in self._only or () for parent in _parents(name)}
        self.places: list[places.Place] = []
        self._seen: set[int] = set()
        self._add_tree("", module, MAX_DEPTH)

    def restore(self) -> None:
        """Put everything back, into the same objects. It can be called many times."""
        for place in self.places:
            place.restore()

    def changes(self) -> dict[str, Any]:
        """A copy of each value that differs now, by dotted name. A deleted attribute gives `places.MISSING`."""
        changed: dict[str, Any] = {}
        for place in self.places:
            for name, value in place.changes():
                # A name that was bound anew comes first, and hides what became of its former value.
                if name not in changed:
                    changed[name] = places.copy_of(value)
        return changed

    def _wants(self, name: str) -> bool:
        return self._only is None or name in self._only or not self._only.isdisjoint(_parents(name))

    def _add_tree(self, prefix: str, root: nn.Module, depth: int) -> None:
        modules = [(name, module) for name, module in root.named_modules(prefix=prefix) if id(module) not in self._seen]
        self._seen.update(id(module) for _, module in modules)
        for name, module in modules:
            # A lazy layer's first call sets its sizes for good.
            if not _is_lazy(module):
                self._add_module(f"{name}." if name else "", module, depth)

    def _add_module(self, prefix: str, module: nn.Module, depth: int) -> None:
        def wanted(key: str) -> bool:
            return _is_users(key) and not torch_internals.is_registered(module, key) and self._wants(prefix + key)

        self.places.append(places.Attributes(prefix, vars(module), wanted))
        self._add_table(prefix, torch_internals.buffers_of(module), depth)
        self._add_attributes(prefix, module, depth)
        if self._frozen_weights:
            for key, weight in module.named_parameters(recurse=False):
                self._add(prefix + key, weight, depth)

    def _add_attributes(self, prefix: str, module: nn.Module, depth: int) -> None:
        for key in [key for key in vars(module) if _is_users(key)]:
            self._add(prefix + key, vars(module)[key], depth)

    def _add_table(self, prefix: str, table: MutableMapping[str, Any], depth: int) -> None:
        self.places.append(places.Attributes(prefix, table, lambda key: self._wants(prefix + key)))
        for key, value in list(table.items()):
            self._add(prefix + key, value, depth)

    def _add(self, name: str, value: Any, depth: int) -> None:
        kind: type = type(value)  # not isinstance, which a proxy would pass on to its target
        if issubclass(kind, places.SCALARS) or id(value) in self._seen or not depth:
            return
        wanted = self._wants(name)
        if not wanted and name not in self._on_the_way:
            return
        if issubclass(kind, nn.Module):
            self._add_tree(name, value, depth - 1)
            return
        self._seen.add(id(value))
        if wanted and (place := self._place_for(name, value)):
            self.places.append(place)
        if issubclass(kind, dict | list | tuple | collections.deque):
            if len(value) <= _MAX_MEMBERS:
                for key, member in list(value.items() if isinstance(value, dict) else enumerate(value)):
                    self._add(f"{name}.{key}", member, depth - 1)
        elif self._holds_state(kind):
            if hasattr(value, "__dict__"):
                self._add_table(f"{name}.", vars(value), depth - 1)
            if _slots(kind):  # type: ignore[arg-type]
                self._add_table(f"{name}.", _Slots(value), depth - 1)

    def _holds_state(self, kind: type) -> bool:
        return _is_helper(kind)

    def _place_for(self, name: str, value: Any) -> places.Place | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            trainable = value.requires_grad and value.is_leaf
            if trainable or (isinstance(value, nn.Parameter) and not self._frozen_weights):
                return None
            return places.TensorValues(name, value) if places.has_plain_memory(torch_internals.local(value)) else None
        if kind is np.ndarray and value.flags.writeable and value.dtype != object:
            return places.ArrayValues(name, value)
        if issubclass(kind, places.GENERATORS) and not issubclass(kind, random.SystemRandom):
            return places.GeneratorState(name, value)
        return places.Contents(name, value) if issubclass(kind, places.CONTAINERS) else None


def _is_users(attribute: str) -> bool:
    return attribute not in _LEFT_ALONE and not attribute.startswith(torch_internals.FSDP_ATTRIBUTE_PREFIXES)


def _is_lazy(module: Any) -> bool:
    return issubclass(type(module), nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


@functools.lru_cache(maxsize=1024)
def _is_helper(kind: type) -> bool:
    """Whether objects of the class are plain holders of state, such as a running mean or a key-value cache."""
    packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    if issubclass(kind, type | enum.Enum | types.ModuleType) or not _MACHINERY.isdisjoint(packages):
        return False
    # Any base counts: a class that a metaclass makes, as PyTorch Geometric's batches are, says that it is from `abc`.
    return kind in _NAMESPACES or not sys.stdlib_module_names.issuperset(packages)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


class _Slots(MutableMapping[str, Any]):
    """An object's `__slots__`, as `vars` gives its other attributes."""

    def __init__(self, holder: Any) -> None:
        kind: type = type(holder)
        self.holder, self.slots = holder, _slots(kind)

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
