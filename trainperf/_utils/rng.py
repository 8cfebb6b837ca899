"""Save, compare, restore and reseed random generators: Python's, NumPy's and torch's, global or held by an object."""

import contextlib
import itertools
import logging
import random
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from trainperf._utils.crawl import Reference, crawl, item_count, references
from trainperf._utils.fingerprint import digest
from trainperf._utils.optional import np
from trainperf._utils.schedule import CheckSchedule

GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_SCALARS = (int, float, str, bytes, type(None), np.generic)
_NOT_SEARCHED = (*_SCALARS, np.ndarray, torch.Tensor, types.FrameType, logging.Logger, CheckSchedule)
# A longer collection is taken to hold samples, and only its first items are searched for generators.
_LONG_LIST, _LONG_DICT, _FIRST_ITEMS = 100, 1000, 8


class RNGState:
    """The current state of the global generators, and of those that the `holders` can reach.

    Of the accelerators' generators it covers that of `device`, or without one those of all CUDA devices if CUDA is in
    use. It never initialises CUDA by itself. Two states are equal if the same numbers would be drawn from them.
    """

    def __init__(self, device: torch.device | None = None, holders: Iterable[Any] = ()) -> None:
        held = {f"held:{number}": generator for number, generator in enumerate(find_generators(holders))}
        self._generators = global_generators(device) | held
        self._states = self._read()

    def restore(self) -> None:
        """Put the generators back. It can be called many times."""
        for name, state in self._states.items():
            set_state(self._generators[name], state)

    def current(self) -> "RNGState":
        """The state that the same generators have now, without searching for them again."""
        state = object.__new__(RNGState)
        state._generators, state._states = self._generators, self._read()
        return state

    def changed(self) -> list[str]:
        """The names of the generators that have been drawn from or seeded since."""
        return [name for name, state in self._read().items() if not same_state(state, self._states[name])]

    def state_dict(self) -> dict[str, Any]:
        """By name, in types that `torch.load(weights_only=True)` accepts."""
        return {name: _without_arrays(state) for name, state in self._states.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Set the generators to saved states. One that was not saved, as on other hardware, is left alone."""
        self._states |= {name: states[name] for name in self._generators if states.get(name) is not None}
        self.restore()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RNGState) or self._states.keys() != other._states.keys():
            return False
        return all(same_state(state, other._states[name]) for name, state in self._states.items())

    def _read(self) -> dict[str, Any]:
        return {name: get_state(generator) for name, generator in self._generators.items()}


@contextlib.contextmanager
def preserve_rng(device: torch.device | None = None, holders: Iterable[Any] = ()) -> Iterator[RNGState]:
    """Restore the generators on leaving the block, also after an error."""
    state = RNGState(device, holders)
    try:
        yield state
    finally:
        state.restore()


@dataclass(frozen=True)
class _DeviceGenerator:
    """An accelerator's default generator. Not every backend exposes it as an object."""

    device: torch.device

    def get_state(self) -> torch.Tensor:
        return torch.get_device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    """By name: "python", "numpy", "torch", and the type of `device` or, without one, "cuda:0" and so on."""
    # The functions of `random` and `np.random` are methods of their global generators.
    methods: dict[str, Any] = {"python": random.random, "numpy": np.random.rand}
    generators = {name: method.__self__ for name, method in methods.items() if method}
    generators["torch"] = torch.default_generator
    if device is None and torch.cuda.is_initialized():
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        generators |= {name: _DeviceGenerator(torch.device(name)) for name in names}
    elif device is not None and device.type not in ("cpu", "meta"):
        generators[device.type] = _DeviceGenerator(device)
    return generators


def is_generator(value: Any) -> bool:
    """Whether it is a generator with a state. SystemRandom has none."""
    return issubclass(type(value), GENERATORS) and not issubclass(type(value), random.SystemRandom)


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)  # the legacy form knows only MT19937
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bit_generator(generator).state
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bit_generator(generator).state = state
    else:
        generator.set_state(state)


def _bit_generator(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def same_state(first: Any, second: Any) -> bool:
    """Compare two results of `get_state`."""
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    return bool(_without_arrays(first) == _without_arrays(second))


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def reseed(generator: Any, seed: int) -> None:
    """Mix `seed` into the generator's state. Two that were in step, as for an image and its mask, stay in step."""

    def mixed(draw: Any) -> int:
        return int(digest([int(seed), int(draw)]), 16)

    if isinstance(generator, torch.Generator):
        generator.manual_seed(mixed(torch.randint(2**62, (), generator=generator, device=generator.device)))
    elif isinstance(generator, random.Random):
        generator.seed(mixed(generator.getrandbits(62)))
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, get_state(generator)["bit_generator"])
        state = kind(mixed(generator.randint(2**62, dtype=np.int64))).state
        generator.set_state(state | {"has_gauss": 0, "gauss": 0.0})
    else:
        bits = _bit_generator(generator)
        bits.state = type(bits)(mixed(bits.random_raw())).state


def find_generators(holders: Iterable[Any]) -> list[Any]:
    """The generators that the objects hold or that their code names, less the global ones.

    A NumPy Generator is given as its bit generator, which several may share. An accelerator's generator is left out
    where it cannot be used, as in a forked DataLoader worker.
    """
    found: list[Any] = []
    seen = {id(generator): generator for generator in global_generators(torch.device("cpu")).values()}

    def search(roots: Iterable[Any]) -> bool:
        count = len(found)
        for _ in crawl(roots, follow, seen=seen):
            pass
        return len(found) > count

    def follow(value: Any) -> Iterable[Reference]:
        kind = type(value)
        if issubclass(kind, _NOT_SEARCHED):
            return ()
        if issubclass(kind, np.random.Generator):
            return [Reference("bit_generator", value.bit_generator)]
        if issubclass(kind, GENERATORS):
            found.extend([value] if is_generator(value) and _is_usable(value) else [])
            return ()
        if item_count(value) > (_LONG_DICT if issubclass(kind, dict) else _LONG_LIST):
            first = [reference.value for reference in itertools.islice(references(value), _FIRST_ITEMS)]
            search(first[:-1])
            each_has_its_own = search(first[-1:])
            if not each_has_its_own and not any(callable(item) or issubclass(type(item), Dataset) for item in first):
                return ()
        return references(value)

    search(holders)
    seen.clear()  # the two functions above form a cycle, which would keep all of it alive
    return found


def _is_usable(generator: Any) -> bool:
    if not isinstance(generator, torch.Generator) or generator.device.type == "cpu":
        return True
    return torch.utils.data.get_worker_info() is None
