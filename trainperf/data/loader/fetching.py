"""What a loader reads from in place of the user's data set: the same samples, by the fastest way that was checked."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, get_worker_info

from trainperf.data.loader import in_memory
from trainperf.data.loader.dataset_cache import DatasetCache, read_as_written
from trainperf.data.loader.fusing import Fusing, Manner
from trainperf.data.loader.slots import Slot, is_pipeline, standing_in, transform_slots
from trainperf.data.transforms.recognise import steps_of
from trainperf.data.transforms.render import Work, render
from trainperf.data.transforms.unread import reading_later


class Collated(NamedTuple):
    """A batch that needs no collate function. Its images may still be a `Work` or `Unfinished`."""

    batch: Any


@dataclass(frozen=True)
class Way:
    """How batches are fetched. With neither `by_rows` nor a `manner`, it is as written, and `reason` says why."""

    by_rows: bool = False
    manner: Manner | None = None
    reason: str = ""
    # What the check saw: the positions in `Fetcher.steps` that were fused, and whether DALI could decode the files.
    fused: tuple[int, ...] = ()
    suits_dali: bool = False
    work: tuple[Work, ...] = ()  # on which DALI is yet to be checked

    @property
    def is_fast(self) -> bool:
        return self.by_rows or self.manner is not None


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)


@dataclass(eq=False)
class Fetcher:
    dataset: Any
    collates: bool  # the loader has torch's own collate function, so batches may be made here
    channels_last: bool = False
    leaves_work: bool = False  # for DALI, in the training process
    cache: DatasetCache | None = None
    way: Way = field(default_factory=Way)
    # Chooses the way again, from these keys, once the transforms are other ones.
    choose: Callable[["Fetcher", Sequence[Any]], Way] | None = None
    say: Callable[[str], None] = _warn

    def __post_init__(self) -> None:
        self.look_for_transforms()
        self.checked = self._signature()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker's copy of the data set has places of its own."""
        return {key: value for key, value in vars(self).items() if key not in ("say", "slots")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, say=_warn, slots=None)

    def look_for_transforms(self) -> None:
        self.slots: list[Slot] | None = transform_slots(self.dataset)

    def pipelines(self) -> list[Slot]:
        if self.slots is None:
            self.look_for_transforms()
        return [slot for slot in self.slots or () if is_pipeline(slot.get())]

    def steps(self) -> list[Any]:
        return [step for slot in self.pipelines() for step in steps_of(slot.get())]

    def _signature(self) -> list[Any]:
        return [self.collates, *self.steps()]

    def is_checked(self) -> bool:
        return self.choose is None or list(map(id, self._signature())) == list(map(id, self.checked))

    def adopt(self, way: Way) -> None:
        if self.way.is_fast and not way.is_fast:
            self.tell(f"The data set has changed, and its transforms now run as written: {way.reason}.")
        self.way, self.checked = way, self._signature()

    def tell(self, text: str) -> None:
        (_warn if get_worker_info() else self.say)(text)

    def fetch(self, keys: Sequence[Any]) -> Any:
        if self.cache and (change := self.cache.change(thorough=False)):
            self.tell(change)
        if self.choose and not self.is_checked():
            self.adopt(self.choose(self, keys))
        if self.way.by_rows and in_memory.is_in_memory(self.dataset):
            with contextlib.suppress(Exception):
                return Collated(in_memory.batch_of(self.dataset, keys))
        while manner := self.way.manner:
            before, fusing = torch.get_rng_state(), Fusing(manner)
            batch = None
            # Whatever fails here is read again as written, where it fails, or is caught, as the user expects.
            with contextlib.suppress(Exception):
                batch = self.fused(keys, fusing)
            is_settled = fusing.draws.settle()
            if batch is not None and is_settled and not fusing.touches:
                return batch
            torch.set_rng_state(before)
            plainer = replace(manner, draws_in_bulk=manner.draws_in_bulk and is_settled)
            plainer = replace(plainer, defers=manner.defers and not fusing.touches)
            if plainer == manner:
                break
            self.way = replace(self.way, manner=plainer)
        return self.read(keys)

    def read(self, keys: Sequence[Any], fusing: Fusing | None = None) -> Any:
        if self.cache:
            return self.cache.read(keys, fusing.runner if fusing else None)
        return read_as_written(self.dataset, keys)

    def fused(self, keys: Sequence[Any], fusing: Fusing) -> Any:
        """`Collated`, or else the samples."""
        calls = [(slot, fusing.runner(steps_of(slot.get()), slot.get())) for slot in self.pipelines()]
        with standing_in(calls), reading_later():
            samples = self.read(keys, fusing)
        if not self.collates or type(samples) is not list:
            return fusing.filled_in(samples)
        join = _left if self.leaves_work else functools.partial(render, channels_last=self.channels_last, to_send=True)
        return Collated(fusing.collate(samples, join))


def _left(work: Work) -> Work:
    return work


class Fetching:
    """The loader's `dataset` while an epoch starts. A worker's code reaches the user's own through it."""

    def __init__(self, fetcher: Fetcher) -> None:
        vars(self)["_fetcher"] = fetcher

    def __getitems__(self, keys: Sequence[Any]) -> Any:
        return self._fetcher.fetch(keys)

    def __getitem__(self, key: Any) -> Any:
        return self._fetcher.dataset[key]

    def __len__(self) -> int:
        return len(self._fetcher.dataset)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._fetcher.dataset)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Fetching, (self._fetcher,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher.dataset, name, value)


def collate_the_rest(samples: Any) -> Any:
    """In the place of `default_collate`."""
    return samples.batch if type(samples) is Collated else default_collate(samples)
