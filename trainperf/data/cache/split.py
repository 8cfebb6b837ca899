"""Split a dataset's transforms into a deterministic head, which is cached, and a random tail, which runs each time."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from trainperf._utils.rng import RNGState
from trainperf.data.cache.base import Fuse
from trainperf.data.cache.dependencies import track_dependencies
from trainperf.data.cache.serialize import TailCall, serialize
from trainperf.data.dataset_state import DatasetState
from trainperf.data.transforms.intercept import TransformSlots, intercept_calls, original_transform
from trainperf.data.transforms.lazy_image import LazyImage, lazy_decoding
from trainperf.data.transforms.parse import call_steps, steps_of, torchvision_name
from trainperf.data.transforms.threads import parallel_for
from trainperf.errors import Unsupported

# Under `transforms=fused` these cost next to nothing, and uint8 takes a quarter of the space of floats.
_TO_TENSOR = ("ToTensor", "ToImage", "PILToTensor")
_ALBUMENTATIONS_RESIZES = ("Resize", "SmallestMaxSize", "LongestMaxSize")


class NotCacheable(Exception):
    """Whole samples cannot be cached. The message is a clause whose subject is the dataset."""


class SplitDataset(TransformSlots):
    """`head_lengths` maps the number of each slot that has a random tail to the count of steps before it."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.head_lengths: dict[int, int] = {}
        self.caches_albumentations_resize = True

    def head(self, number: int) -> list[Any]:
        transform = original_transform(self.slots[number])
        if self.caches_albumentations_resize and (resize := _leading_resize(transform)):
            return [resize]
        return steps_of(transform)[: self.head_lengths[number]]

    def tails(self, fuse: Fuse | None = None) -> dict[int, Callable[..., Any]]:
        """Of the transforms that the dataset holds now."""
        tails = {}
        for number, length in self.head_lengths.items():
            transform = original_transform(self.slots[number])
            steps = steps_of(transform)[length:]
            tail = functools.partial(call_steps, steps) if length else transform
            tails[number] = fuse(steps, tail) if fuse else tail
        return tails

    def find_heads(self, keys: Sequence[Any], keep_uint8: bool) -> None:
        """Read these samples. A head ends at the first step that draws a random number or changes when called."""
        rng, is_nested = RNGState(holders=[self.dataset]), False
        self.head_lengths = {}

        def run_transform(number: int, transform: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_nested
            if is_nested:  # inside another transform
                return transform(*args, **kwargs)
            is_nested = True
            try:
                steps = [functools.partial(run_step, number, *pair) for pair in enumerate(steps_of(transform))]
                return call_steps(steps, *args, **kwargs)
            finally:
                is_nested = False

        def run_step(number: int, position: int, step: Any, /, *args: Any, **kwargs: Any) -> Any:
            if position >= self.head_lengths.get(number, position + 1):
                return step(*args, **kwargs)
            name, rng_before = torchvision_name(step) or "", rng.current()
            reads_file = any(isinstance(arg, str | os.PathLike) and os.path.isfile(arg) for arg in args)
            state = None if name or reads_file else DatasetState(step)
            with track_dependencies() as dependencies:
                result = step(*args, **kwargs)
            is_random = name.startswith("Random") or dependencies.used_entropy or rng_before.changed()
            if is_random and reads_file:
                raise Unsupported("A cache would freeze the randomness in the dataset's loader. Move it to transform.")
            if is_random or (keep_uint8 and name in _TO_TENSOR) or (state and _has_changed(step, state)):
                self.head_lengths[number] = position
            return result

        calls = [(slot, functools.partial(run_transform, number, slot.get())) for number, slot in enumerate(self.slots)]
        with intercept_calls(calls):
            for key in keys:
                self.dataset[key]

    def record(self, keys: Sequence[Any]) -> tuple[list[bytes], list[str]]:
        """Each sample without its tails, and the files that were opened. Raises if a random number was drawn."""
        rng = RNGState(holders=[self.dataset])
        with track_dependencies() as dependencies:
            try:
                with lazy_decoding():
                    records = self._record(keys)
            except OSError:  # a damaged file, which the dataset may handle if it gets to see the error
                records = self._record(keys)
        if dependencies.used_entropy or rng.changed():
            rng.restore()
            raise NotCacheable("draws random numbers outside its transforms")
        return records, list(dependencies.paths)

    def _record(self, keys: Sequence[Any]) -> list[bytes]:
        uses: list[bool] = []
        calls: list[TailCall] = []
        postponed_heads: dict[int, list[Any]] = {}  # by the id of the call

        def run_head(number: int, head: list[Any], /, *args: Any, **kwargs: Any) -> TailCall:
            is_lazy = len(args) == 1 and type(args[0]) is LazyImage and args[0].source is not None
            # torchvision's steps are thread-safe, so they run later in the pool, together with the decoding.
            is_postponed = is_lazy and all(torchvision_name(step) not in (None, "Lambda") for step in head)
            if is_postponed:
                args = (args[0].convert(args[0].mode),)
            else:
                if head and is_albumentations(head[0]):
                    # On a copy, so that the pipeline's generators stay as they are.
                    kwargs = copy.deepcopy(head[0])(**kwargs) if kwargs.keys() <= {"image", "mask"} else kwargs
                elif head:
                    args = tuple(call_steps(head, *args)) if len(args) > 1 else (call_steps(head, *args),)
                args, kwargs = tuple(map(_copy_array, args)), {name: _copy_array(arg) for name, arg in kwargs.items()}
            calls.append(TailCall(uses, number, args, kwargs))
            if is_postponed:
                postponed_heads[id(calls[-1])] = head
            return calls[-1]

        samples: list[Any] = []
        with intercept_calls(
            [(self.slots[n], functools.partial(run_head, n, self.head(n))) for n in self.head_lengths]
        ):
            for key in keys:
                with _refusing_placeholder_use(uses):
                    sample = self.dataset[key]
                samples.append((sample, calls[:]))
                calls.clear()

        def finish(position: int) -> None:
            for call in samples[position][1]:
                if id(call) in postponed_heads:
                    call.args = (call_steps(postponed_heads[id(call)], *call.args),)
            samples[position] = serialize(*samples[position])

        parallel_for(finish, range(len(samples)), torch.get_num_threads())
        return samples


def is_albumentations(value: Any) -> bool:
    return type(value).__module__.startswith("albumentations.")


def _leading_resize(transform: Any) -> Any:
    """The first step of an albumentations Compose, if it always resizes to one size and has no boxes to move.

    The Compose itself is never taken apart. It later resizes an image that has that size already, to no effect.
    """
    if not is_albumentations(transform) or type(transform).__name__ != "Compose":
        return None
    if transform.p < 1 or transform.processors or not transform.transforms:
        return None
    first = transform.transforms[0]
    is_resize = is_albumentations(first) and type(first).__name__ in _ALBUMENTATIONS_RESIZES
    return first if is_resize and first.p >= 1 and isinstance(getattr(first, "max_size", None), int | None) else None


@contextlib.contextmanager
def _refusing_placeholder_use(uses: list[bool]) -> Iterator[None]:
    try:
        yield
    except Exception:
        if not uses:
            raise
    if uses:
        raise NotCacheable("works on what its random transform returns")


def _has_changed(step: Any, before: DatasetState) -> bool:
    """Whether a call changed one of the step's own attributes, as in an augmentation that grows stronger over time."""
    changed = before.differences(DatasetState(step))
    return any(path.count(".") == 1 and hasattr(step, path.partition(".")[2]) for path in changed)


def _copy_array(value: Any) -> Any:
    """The dataset may later overwrite an array that it gave to a transform."""
    if issubclass(type(value), torch.Tensor):
        return value.clone()
    return copy.copy(value) if issubclass(type(value), np.ndarray) else value
