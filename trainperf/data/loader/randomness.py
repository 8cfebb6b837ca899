"""Give each worker of a DataLoader, in each epoch, random numbers of its own.

A worker starts with a copy of the data set. torch seeds the global generators in it, but a generator that the data
set holds is copied as it is, and so every worker in every epoch would draw the same augmentations.
"""

import functools
import gc
import importlib
import itertools
import logging
import os
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, get_worker_info

from trainperf._utils.source import globals_used, is_library

GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_DATA = (bool, int, float, str, bytes, type(None), np.generic, np.ndarray, torch.Tensor, types.FrameType)
# A longer collection is taken to hold samples, of which only the first few are searched.
_LONG_LIST, _LONG_DICT, _FIRST_FEW = 100, 1000, 8


def fresh_randomness(loader: DataLoader[Any]) -> Callable[[], object]:
    """Make the loader's workers seed every generator that they can reach. Returns the way back."""
    before = loader.worker_init_fn
    if isinstance(before, _SeedWorker):
        return lambda: None
    # torch sends a generator's state to a spawned worker through shared memory that it has already freed.
    ForkingPickler.register(torch.Generator, lambda generator: (pickle.loads, (pickle.dumps(generator),)))
    vars(loader)["worker_init_fn"] = _SeedWorker(before, None if before else _lightnings_init(), loader.collate_fn)
    return lambda: vars(loader).update(worker_init_fn=before)


def _lightnings_init() -> Callable[[int], None] | None:
    """What `seed_everything(workers=True)` adds to a loader, but only to one that has no `worker_init_fn`."""
    if not int(os.environ.get("PL_SEED_WORKERS", 0)):
        return None
    package = "lightning_fabric" if "lightning_fabric" in sys.modules else "lightning.fabric"
    init = importlib.import_module(f"{package}.utilities.seed").pl_worker_init_function
    return functools.partial(init, rank=dist.get_rank() if dist.is_initialized() else 0)


@dataclass
class _SeedWorker:
    users_init: Callable[[int], None] | None
    lightnings_init: Callable[[int], None] | None
    # A spawned worker gets this object and its collate function in one pickle, so this is the one that it calls.
    collate: Any

    def __call__(self, worker_id: int) -> None:
        if init := self.users_init or self.lightnings_init:
            init(worker_id)
        worker = get_worker_info()
        assert worker is not None
        # The user's function may have given the global generators the same seed in every epoch.
        reseed_generators([worker.dataset, self.collate], worker.seed, and_global=bool(self.users_init))


def reseed_generators(roots: list[Any], seed: int, and_global: bool = False) -> None:
    """Set the generators that the objects hold on a course of their own."""
    shared = _global_generators()
    held = generators_in(roots, skip=shared)
    for generator in held + shared if and_global else held:
        _reseed(generator, seed)


def _global_generators() -> list[Any]:
    # The functions of `random` and `np.random` are methods of their global generators.
    return [torch.default_generator, random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]


class RandomStates:
    """The states of the global generators, and of those that the objects hold, to be put back by `restore`."""

    def __init__(self, roots: list[Any]) -> None:
        shared = _global_generators()
        self._generators = shared + generators_in(roots, skip=shared)
        self._states = [_state_of(generator) for generator in self._generators]

    def now(self) -> bytes:
        """Equal for as long as nothing is drawn."""
        states = map(_state_of, self._generators)
        return pickle.dumps([state.numpy() if isinstance(state, torch.Tensor) else state for state in states])

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.BitGenerator):
                generator.state = state
            else:
                generator.set_state(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else generator.get_state()


def _reseed(generator: Any, worker_seed: int) -> None:
    """The generator's own state goes into its new seed. Two that were in step, for an image and its mask, stay so."""

    def mixed(draw: Any) -> int:
        return int(np.random.SeedSequence([worker_seed, int(draw)]).generate_state(1, np.uint64)[0])

    if isinstance(generator, torch.Generator):
        generator.manual_seed(mixed(torch.randint(2**62, (), generator=generator, device="cpu")))
    elif isinstance(generator, random.Random):
        generator.seed(mixed(generator.getrandbits(62)))
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        state = kind(mixed(generator.randint(2**62, dtype=np.int64))).state
        generator.set_state(state | {"has_gauss": 0, "gauss": 0.0})
    else:
        generator.state = type(generator)(mixed(generator.random_raw())).state


def generators_in(roots: Iterable[Any], skip: Iterable[Any] = ()) -> list[Any]:
    """The generators that the objects hold, or that their code names. No property or `__getattr__` is run."""
    seen = {id(value): value for value in skip}

    def search(starts: Iterable[Any]) -> list[Any]:
        generators, waiting = [], deque(starts)
        while waiting:
            value = waiting.popleft()
            kind = type(value)
            if issubclass(kind, _DATA) or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(kind, np.random.Generator):
                waiting.append(value.bit_generator)
            elif issubclass(kind, GENERATORS):
                generators += [value] if _can_be_seeded(value) else []
            elif (members := _members_if_long(value)) is None:
                waiting.extend(_referents(value))
            else:
                first = list(itertools.islice(members, _FIRST_FEW))
                generators += search(first[:-1])
                # If even the last of them brings a new generator, then each member has its own.
                brought = search(first[-1:])
                generators += brought
                if brought or any(callable(member) or issubclass(type(member), Dataset) for member in first):
                    waiting.extend(members)
        return generators

    return search(roots)


def _can_be_seeded(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):
        return generator.device.type == "cpu"  # a forked worker cannot touch an accelerator
    return not isinstance(generator, random.SystemRandom)


def _members_if_long(value: Any) -> Iterator[Any] | None:
    if issubclass(type(value), dict):
        return iter(dict.values(value)) if dict.__len__(value) > _LONG_DICT else None
    for kind in (list, tuple, set, frozenset, deque):
        if issubclass(type(value), kind):
            return kind.__iter__(value) if kind.__len__(value) > _LONG_LIST else None
    return None


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, types.ModuleType | logging.Logger):
        return []
    if issubclass(kind, type):
        members = (item for base in value.__mro__ if not is_library(base.__module__) for item in vars(base).items())
        # Special attributes other than methods are annotations and schemas, which are large.
        return [member for name, member in members if not name.startswith("__") or type(member) is types.FunctionType]
    if kind is types.FunctionType:
        named = [table[name] for table, name in globals_used(value)]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]
    # This covers attributes, slots, containers, partials, bound methods and closures' cells.
    return [kind, *gc.get_referents(value)]
