"""Cut a data set's work into a fixed head, which a cache can keep, and the random tails of its transforms."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainperf.data.loader.albumentations import is_albumentations, leading_resize, presized
from trainperf.data.loader.randomness import RandomStates
from trainperf.data.loader.slots import Slot, own_transform, standing_in, transform_slots
from trainperf.data.loader.state import State
from trainperf.data.loader.stored import Call, to_bytes
from trainperf.data.loader.watching import watching
from trainperf.data.transforms.recognise import steps_of, torchvision_name
from trainperf.data.transforms.threads import for_each
from trainperf.data.transforms.unread import UnreadImage, reading_later
from trainperf.errors import Unsupported

# Under `transforms=fused` these cost next to nothing, and bytes take a quarter of the room of floats.
_TO_FLOATS = ("ToTensor", "ToImage", "PILToTensor")


class NotFixed(Exception):
    """Why the samples cannot be kept whole."""


def in_turn(steps: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """As Compose calls them. With several arguments, each step returns as many."""
    result = args if len(args) > 1 else args[0] if args else None
    for step in steps:
        result = step(*args, **kwargs)
        args = result if len(args) > 1 else (result,)
    return result


@dataclass
class Cuts:
    """`heads` maps the position of each slot that is cut to the number of its steps that are kept."""

    dataset: Any
    heads: dict[int, int] = field(default_factory=dict)
    presizes: bool = True

    def __post_init__(self) -> None:
        self.slots  # noqa: B018  # found now, before a read can add to the data set

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker's copy of the data set has places of its own."""
        return {key: value for key, value in vars(self).items() if key != "slots"}

    @functools.cached_property
    def slots(self) -> list[Slot]:
        return transform_slots(self.dataset)

    def head(self, number: int) -> list[Any]:
        transform = own_transform(self.slots[number].get())
        if self.presizes and (resize := leading_resize(transform)):
            return [resize]
        return steps_of(transform)[: self.heads[number]]

    def tails(self, runner: Callable[..., Callable[..., Any]] | None = None) -> dict[int, Callable[..., Any]]:
        """Of the transforms that are in place now. `runner` makes a faster one of the steps and the plain one."""
        tails = {}
        for number, kept in self.heads.items():
            transform = own_transform(self.slots[number].get())
            steps = steps_of(transform)[kept:]
            plain = functools.partial(in_turn, steps) if kept else transform
            tails[number] = runner(steps, plain) if runner else plain
        return tails

    def find(self, keys: Sequence[Any], keeps_bytes: bool) -> None:
        """By experiment: a head ends at the first step that draws a number, or that changes when it is called."""
        states, depth = RandomStates([self.dataset]), 0
        self.heads = {}

        def observed(number: int, transform: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if depth:  # within another transform
                return transform(*args, **kwargs)
            depth += 1
            try:
                steps = steps_of(transform)
                return in_turn(
                    [functools.partial(observed_step, number, *pair) for pair in enumerate(steps)], *args, **kwargs
                )
            finally:
                depth -= 1

        def observed_step(number: int, position: int, step: Any, /, *args: Any, **kwargs: Any) -> Any:
            if position >= self.heads.get(number, position + 1):
                return step(*args, **kwargs)
            name, before = torchvision_name(step) or "", states.now()
            reads_file = any(isinstance(arg, str | os.PathLike) and os.path.isfile(arg) for arg in args)
            state = None if name or reads_file else State(step)
            with watching() as watch:
                result = step(*args, **kwargs)
            is_random = name.startswith("Random") or watch.took_entropy or states.now() != before
            if is_random and reads_file:
                raise Unsupported("A cache would freeze the randomness in the data set's loader. Move it to transform.")
            if is_random or (keeps_bytes and name in _TO_FLOATS) or (state and _counts(state, step)):
                self.heads[number] = position
            return result

        with standing_in([(slot, functools.partial(observed, i, slot.get())) for i, slot in enumerate(self.slots)]):
            for key in keys:
                self.dataset[key]

    def record(self, keys: Sequence[Any]) -> tuple[list[bytes], list[str]]:
        """The fixed part of each sample, and the files that were opened. It proves that no number was drawn."""
        states = RandomStates([self.dataset])
        before = states.now()
        with watching() as watch:
            try:
                with reading_later():
                    records = self._record(keys)
            except OSError:  # a damaged file, for which the data set may have a way of its own
                records = self._record(keys)
        if watch.took_entropy or states.now() != before:
            states.restore()
            raise NotFixed("draws random numbers outside its transforms")
        return records, list(watch.paths)

    def _record(self, keys: Sequence[Any]) -> list[bytes]:
        touches: list[bool] = []
        calls: list[Call] = []
        postponed: dict[int, list[Any]] = {}

        def call(number: int, head: list[Any], /, *args: Any, **kwargs: Any) -> Call:
            is_unread = len(args) == 1 and type(args[0]) is UnreadImage and args[0].source is not None
            # These steps are safe on any thread, and the decoding goes with them.
            is_postponed = is_unread and all(torchvision_name(step) not in (None, "Lambda") for step in head)
            if is_postponed:
                args = (args[0].convert(args[0].mode),)
            else:
                if head and is_albumentations(head[0]):
                    kwargs = presized(head[0], kwargs)
                elif head:
                    args = tuple(in_turn(head, *args)) if len(args) > 1 else (in_turn(head, *args),)
                args, kwargs = tuple(map(_snapshot, args)), {name: _snapshot(arg) for name, arg in kwargs.items()}
            calls.append(Call(touches, number, args, kwargs))
            if is_postponed:
                postponed[id(calls[-1])] = head
            return calls[-1]

        samples: list[Any] = []
        with standing_in([(self.slots[n], functools.partial(call, n, self.head(n))) for n in self.heads]):
            for key in keys:
                with _touch_as_refusal(touches):
                    sample = self.dataset[key]
                samples.append((calls[:], sample))
                calls.clear()

        def store(position: int) -> None:
            for made in samples[position][0]:
                if id(made) in postponed:
                    made.args = (in_turn(postponed[id(made)], *made.args),)
            samples[position] = to_bytes(*samples[position])

        for_each(store, range(len(samples)), torch.get_num_threads())
        return samples


@contextlib.contextmanager
def _touch_as_refusal(touches: list[bool]) -> Iterator[None]:
    try:
        yield
    except Exception:
        if not touches:
            raise
    if touches:
        raise NotFixed("works on what its random transform returns")


def _counts(before: State, step: Any) -> bool:
    """Whether a callable object has changed by being called, as one does that grows stronger with time."""
    return any(
        path.count(".") == 1 and hasattr(step, path.partition(".")[2]) for path in before.differences(State(step))
    )


def _snapshot(value: Any) -> Any:
    """The data set may go on to reuse an array that it gave to a transform."""
    if issubclass(type(value), torch.Tensor):
        return value.clone()
    return copy.copy(value) if issubclass(type(value), np.ndarray) else value
